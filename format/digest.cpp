#include "format/digest.h"

#include "format/xxh3.h"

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

uint64_t checksum_of(ByteView bytes, uint64_t seed) {
  return (kHasAvx2 ? xxh64_avx2 : xxh64_baseline)(bytes.data(), bytes.size(), seed);
}

bool checksum_matches(ByteView bytes, uint64_t seed, uint64_t expected, uint64_t mask) {
  return kFuzzing || (checksum_of(bytes, seed) & mask) == expected;
}

bool digest_matches(Digest actual, Digest expected) { return kFuzzing || actual == expected; }

std::string to_hex(Digest digest) { return fmt::format("{:016x}{:016x}", digest.high, digest.low); }

}  // namespace kvtrie
