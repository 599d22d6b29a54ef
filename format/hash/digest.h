#pragma once

// These hashes name and check everything in an archive. Both are XXH3 (spec, "Conventions"):
//
//   a **digest** has 128 bits, and is a name: of a block's content, a segment or a session;
//   a **checksum** has 64 bits, of which some structures store 32, and detects damaged bytes.
//
// Digests add and multiply modulo 2^128. So a session's digest can be a sum of terms, which come in
// any order and do not depend on where blocks are cut (records/content_hash.h).
//
// The hashes guard against accidents, and not against an attacker who may write to the archive.
// Readers compare them with checksum_matches and digest_matches, which a fuzzing build lets pass.
// xxh3.h has the builds of XXH3 for different CPUs, all of which give the same values.

#include <compare>
#include <cstdint>
#include <string>

#include "codec/byte_reader.h"
#include "codec/byte_writer.h"

namespace kvtrie {

// A digest is a 128-bit XXH3 hash, or a sum of them modulo 2^128. Zero stands for "none".
struct Digest {
  uint64_t low = 0;
  uint64_t high = 0;

  auto operator<=>(const Digest&) const = default;
  explicit operator bool() const { return (low | high) != 0; }

  Digest& operator+=(Digest other) {
    low += other.low;
    high += other.high + (low < other.low ? 1 : 0);
    return *this;
  }

  friend Digest operator*(Digest a, Digest b) {
    __extension__ const auto product = static_cast<unsigned __int128>(a.low) * b.low;
    return {.low = static_cast<uint64_t>(product),
            .high = static_cast<uint64_t>(product >> 64) + a.low * b.high + a.high * b.low};
  }
};

struct DigestHash {
  size_t operator()(Digest digest) const { return digest.low; }
};

Digest digest_of(ByteView bytes, uint64_t seed = 0);
// Adds to each sum the digest of its row. The rows are equally long.
void add_digests(ByteView rows, uint64_t seed, std::span<Digest> sums);
uint64_t checksum_of(ByteView bytes, uint64_t seed = 0);

// Returns whether `bytes` have this checksum, of which `mask` selects the stored bits.
bool checksum_matches(ByteView bytes, uint64_t seed, uint64_t expected,
                      uint64_t mask = ~uint64_t{0});
bool digest_matches(Digest actual, Digest expected);

std::string to_hex(Digest digest);

inline Digest read_digest(ByteReader& in) {
  const uint64_t low = in.u64();
  return {.low = low, .high = in.u64()};
}

inline void write_digest(Digest digest, ByteWriter& out) {
  out.u64(digest.low);
  out.u64(digest.high);
}

}  // namespace kvtrie
