#include "format/digest.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace kvtrie {
namespace {

#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
constexpr bool kTrustEverything = true;
#else
constexpr bool kTrustEverything = false;
#endif

}  // namespace

Digest digest_of(ByteView bytes, uint64_t seed) {
  const XXH128_hash_t hash = XXH3_128bits_withSeed(bytes.data(), bytes.size(), seed);
  return {.low = hash.low64, .high = hash.high64};
}

uint64_t checksum_of(ByteView bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

bool checksum_matches(ByteView bytes, uint64_t seed, uint64_t expected, uint64_t mask) {
  return kTrustEverything || (checksum_of(bytes, seed) & mask) == expected;
}

bool digest_matches(Digest actual, Digest expected) { return kTrustEverything || actual == expected; }

std::string to_hex(Digest digest) { return fmt::format("{:016x}{:016x}", digest.high, digest.low); }

}  // namespace kvtrie
