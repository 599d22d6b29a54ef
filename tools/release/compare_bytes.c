/* Zig links its own memcmp and bcmp in place of the system's, and they compare a byte at a time.
   That took a tenth of the time of `pack`, which compares all that it codes. These replace them. */
#include <stddef.h>
#include <stdint.h>

typedef uint64_t Block __attribute__((vector_size(32), aligned(1), may_alias));

int memcmp(const void* left, const void* right, size_t size) {
  const unsigned char* a = left;
  const unsigned char* b = right;
  for (; size >= sizeof(Block); size -= sizeof(Block), a += sizeof(Block), b += sizeof(Block)) {
    const Block different = *(const Block*)a ^ *(const Block*)b;
    if ((different[0] | different[1] | different[2] | different[3]) != 0) break;
  }
  for (; size > 0; --size, ++a, ++b) {
    if (*a != *b) return *a - *b;
  }
  return 0;
}

int bcmp(const void* left, const void* right, size_t size) { return memcmp(left, right, size); }
