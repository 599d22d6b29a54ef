#include "format/xxh3.h"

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

}  // namespace kvtrie
