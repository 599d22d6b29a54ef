#pragma once

#include "codec/lossy/quantised_rows.h"

namespace kvtrie {

// Range-codes the codes of a quick lossy block, a band at a time (kernels/band_coder.h).
class BandCoder {
 public:
  explicit BandCoder(const Kernels& kernels) : kernels_(kernels) {}

  void write(const LoadedBasis& basis, const QuantisedRows& rows, ByteWriter& out);
  // Fills in the codes of `rows` from the rest of `in`.
  void read(const LoadedBasis& basis, ByteReader& in, QuantisedRows& rows);

 private:
  // Calls visit(model, index of the first code, number of codes) for each row.
  template <class Visit>
  void for_each_row(const Basis& basis, const QuantisedRows& rows, const Visit& visit);

  const Kernels& kernels_;
  AlignedVector<int32_t> spreads_;
  std::vector<int32_t> offsets_;
  std::vector<uint8_t> rows_seen_;
  Scratch<uint8_t> choices_;
  Scratch<uint16_t> words_;
};

}  // namespace kvtrie
