#include "format/hash/digest.h"

#include <algorithm>
#include <array>

#include "format/hash/xxh3.h"

namespace kvtrie {
namespace {

#ifdef __x86_64__
const bool kHasAvx2 = __builtin_cpu_supports("avx2") != 0;
#else
constexpr bool kHasAvx2 = false;
#endif

}  // namespace

Digest digest_of(ByteView bytes, uint64_t seed) {
  const Xxh128 hash = (kHasAvx2 ? xxh128_avx2 : xxh128_baseline)(bytes.data(), bytes.size(), seed);
  return {.low = hash.low, .high = hash.high};
}

void add_digests(ByteView rows, uint64_t seed, std::span<Digest> sums) {
  std::array<Xxh128, 128> hashes;  // NOLINT(*-member-init)
  for (size_t first = 0; first < sums.size(); first += hashes.size()) {
    const size_t size = rows.size() / sums.size();
    const size_t count = std::min(hashes.size(), sums.size() - first);
    (kHasAvx2 ? xxh_rows_avx2 : xxh_rows_baseline)(rows.data() + first * size, count, size, seed,
                                                   hashes.data());
    for (size_t r = 0; r < count; ++r)
      sums[first + r] += {.low = hashes[r].low, .high = hashes[r].high};
  }
}

uint64_t checksum_of(ByteView bytes, uint64_t seed) {
  return (kHasAvx2 ? xxh64_avx2 : xxh64_baseline)(bytes.data(), bytes.size(), seed);
}

bool checksum_matches(ByteView bytes, uint64_t seed, uint64_t expected, uint64_t mask) {
  return kFuzzing || (checksum_of(bytes, seed) & mask) == expected;
}

bool digest_matches(Digest actual, Digest expected) { return kFuzzing || actual == expected; }

std::string to_hex(Digest digest) { return fmt::format("{:016x}{:016x}", digest.high, digest.low); }

}  // namespace kvtrie
