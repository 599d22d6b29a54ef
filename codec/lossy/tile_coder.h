#pragma once

#include "codec/lossy/quantised_rows.h"
#include "codec/lossy/spread_model.h"

namespace kvtrie {

// Range-codes the codes of a lossy block that is not quick, one by one (spec, "Codes").
class TileCoder {
 public:
  void write(const Basis& basis, const QuantisedRows& rows, ByteWriter& out);
  // Fills in the codes of `rows` from the rest of `in`.
  void read(const Basis& basis, ByteReader& in, QuantisedRows& rows);
  // Adds to each table's `counts` the symbols that `write` would code with it.
  void count(const Basis& basis, const QuantisedRows& rows, std::span<SizeCounts> counts);

 private:
  struct Range {
    uint16_t start;
    uint16_t frequency;
    uint8_t bits;
    uint8_t lane;
  };

  template <class Visit>
  void for_each_symbol(const Basis& basis, const QuantisedRows& rows, const Visit& visit);

  SpreadModel model_;
  std::vector<Range> ranges_;
  std::vector<uint16_t> words_;
};

}  // namespace kvtrie
