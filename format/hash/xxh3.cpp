#include "format/hash/xxh3.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace kvtrie {

uint64_t KVTRIE_XXH64(const void* bytes, size_t size, uint64_t seed) noexcept {
  return XXH3_64bits_withSeed(bytes, size, seed);
}

Xxh128 KVTRIE_XXH128(const void* bytes, size_t size, uint64_t seed) noexcept {
  const XXH128_hash_t hash = XXH3_128bits_withSeed(bytes, size, seed);
  return {.low = hash.low64, .high = hash.high64};
}

// This gives the same hashes as one call for each row, but makes the secret from the seed only
// once.
void KVTRIE_XXH_ROWS(const void* rows, size_t count, size_t size, uint64_t seed,
                     Xxh128* hashes) noexcept {
  alignas(64) unsigned char secret[XXH3_SECRET_DEFAULT_SIZE];  // NOLINT(*-c-arrays)
  XXH3_generateSecret_fromSeed(secret, seed);
  for (size_t r = 0; r < count; ++r) {
    const XXH128_hash_t hash = XXH3_128bits_withSecretandSeed(
        static_cast<const char*>(rows) + r * size, size, secret, sizeof secret, seed);
    hashes[r] = {.low = hash.low64, .high = hash.high64};
  }
}

}  // namespace kvtrie
