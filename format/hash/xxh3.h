#pragma once

#include <cstddef>
#include <cstdint>

namespace kvtrie {

// XXH3 picks its instructions when it is compiled, and distributions build it for SSE2, so
// xxh3.cpp is compiled twice. It includes no header with inline functions of ours, which the linker
// could then take in their AVX2 form.

struct Xxh128 {
  uint64_t low;
  uint64_t high;
};

uint64_t xxh64_baseline(const void* bytes, size_t size, uint64_t seed) noexcept;
uint64_t xxh64_avx2(const void* bytes, size_t size, uint64_t seed) noexcept;
Xxh128 xxh128_baseline(const void* bytes, size_t size, uint64_t seed) noexcept;
Xxh128 xxh128_avx2(const void* bytes, size_t size, uint64_t seed) noexcept;
// These hash each of `count` rows of `size` bytes.
void xxh_rows_baseline(const void* rows, size_t count, size_t size, uint64_t seed,
                       Xxh128* hashes) noexcept;
void xxh_rows_avx2(const void* rows, size_t count, size_t size, uint64_t seed,
                   Xxh128* hashes) noexcept;

}  // namespace kvtrie
