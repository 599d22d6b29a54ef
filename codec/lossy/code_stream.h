#pragma once

#include "codec/entropy/side_streams.h"
#include "codec/lossy/quantised_rows.h"
#include "codec/lossy/spread_model.h"

namespace kvtrie {

// Returns the symbol for a code whose low `shift` bits are stored raw, or the escape if the table
// lacks it.
inline int symbol_of(int code, int shift, const SymbolTable& table) {
  const int symbol = (code + (1 << shift >> 1)) >> shift;
  const bool listed = std::abs(symbol) <= kLargestSymbol && table.entry(symbol).frequency != 0;
  return listed ? symbol : kEscapeSymbol;
}

// Converts quantised rows to a lossy block's bytes and back, with no loss (spec, "Lossy blocks").
class CodeStream {
 public:
  // Returns the block's bytes, which are valid until the next call.
  ByteView write(const Basis& basis, const QuantisedRows& rows);
  // Reads a block that has `count` rows beside its mean. `coded` is untrusted.
  void read(const Basis& basis, ByteView coded, size_t count, QuantisedRows& rows);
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
  void write_headers(const Basis& basis, const QuantisedRows& rows, ByteWriter& out);
  void read_headers(const Basis& basis, ByteReader& in, QuantisedRows& rows);

  SpreadModel model_;
  StreamWriter writer_;
  StreamReader reader_;
  std::vector<Range> ranges_;
  std::vector<uint16_t> words_;
  Bytes bytes_;
};

}  // namespace kvtrie
