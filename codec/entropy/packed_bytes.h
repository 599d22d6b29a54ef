#pragma once

#include "codec/byte_reader.h"
#include "codec/byte_writer.h"

namespace kvtrie {

enum class Packing : uint8_t {
  kMatches,      // zstd as usual
  kCounts,       // its Huffman code alone: for bytes that do not repeat, smaller and twice as fast
  kCountsOrRaw,  // the same, where that saves enough to be worth decoding
};

// Writes `bytes` as a zstd frame, or as they are where that is no smaller (`packed` in the spec's
// "Conventions").
void write_packed(ByteView bytes, ByteWriter& out, Packing packing = Packing::kMatches);

// Passes over what read_packed would read, and returns that.
ByteView skip_packed(ByteReader& in);

// Returns the unpacked bytes, which lie in the reader's input or in `scratch`.
ByteView read_packed(ByteReader& in, size_t most_bytes, Scratch<uint8_t>& scratch);

}  // namespace kvtrie
