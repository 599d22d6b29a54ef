#pragma once

#include "codec/entropy/side_streams.h"
#include "codec/lossy/band_coder.h"
#include "codec/lossy/tile_coder.h"

namespace kvtrie {

// Converts quantised rows to a lossy block's bytes and back, with no loss (spec, "Lossy blocks").
class CodeStream {
 public:
  explicit CodeStream(const Kernels& kernels) : bands_(kernels) {}

  // Returns the block's bytes, which are valid until the next call.
  ByteView write(const LoadedBasis& basis, const QuantisedRows& rows);
  // Reads a block that has `count` rows beside its mean. `coded` is untrusted.
  void read(const LoadedBasis& basis, ByteView coded, size_t count, QuantisedRows& rows);

 private:
  void write_headers(const Basis& basis, const QuantisedRows& rows, ByteWriter& out);
  void read_headers(const Basis& basis, ByteReader& in, QuantisedRows& rows);

  StreamWriter writer_;
  StreamReader reader_;
  TileCoder tiles_;
  BandCoder bands_;
  Bytes bytes_;
};

}  // namespace kvtrie
