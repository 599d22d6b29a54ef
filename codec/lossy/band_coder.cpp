#include "codec/lossy/band_coder.h"

#include <ranges>

#include "codec/entropy/range_code.h"
#include "codec/lossy/spread_model.h"

namespace kvtrie {

template <class Visit>
void BandCoder::for_each_row(const Basis& basis, const QuantisedRows& rows, const Visit& visit) {
  spreads_.resize(basis.width());
  std::ranges::transform(basis.spreads, spreads_.begin(), first_spread);
  offsets_.assign((basis.width() + kBand - 1) / kBand, 0);
  rows_seen_.assign(offsets_.size(), 0);
  for (size_t r = 0, first = 0; r < rows.rows.size(); first += rows.rows[r++].width()) {
    visit(BandModel{.spreads = spreads_.data(),
                    .offsets = offsets_.data(),
                    .rows_seen = rows_seen_.data(),
                    .drift = first_drift(rows.rows[r].level, r == 0),
                    .is_mean = r == 0},
          first, rows.rows[r].width());
  }
}

void BandCoder::write(const LoadedBasis& basis, const QuantisedRows& rows, ByteWriter& out) {
  const BandTables& tables = basis.band_tables();
  const int16_t* const codes = rows.codes.data();
  uint8_t* const choices = choices_.take(rows.codes.size()).data();
  for_each_row(basis, rows, [&](const BandModel& model, size_t first, size_t count) {
    kernels_.band.choose(tables, model, codes + first, count, choices + first);
  });
  uint16_t* const words = words_.take(2 * rows.codes.size() + kLanes).data();
  RangeEncoder coder{.states = {}, .next_word = words};
  coder.states.fill(kLowestState);
  size_t first = rows.codes.size();
  for (const QuantisedRow& row : std::views::reverse(rows.rows)) {
    first -= row.width();
    kernels_.band.encode(tables, choices + first, codes + first, row.width(), coder);
  }
  out.bytes(bytes_of(std::span(words, coder.next_word)));
  out.bytes(bytes_of(coder.states));
}

void BandCoder::read(const LoadedBasis& basis, ByteReader& in, QuantisedRows& rows) {
  const BandTables& tables = basis.band_tables();
  RangeDecoder coder = open_range_decoder(in);
  for_each_row(basis, rows, [&](const BandModel& model, size_t first, size_t count) {
    kernels_.band.decode(tables, model, coder, count, rows.codes.data() + first);
    if (coder.words_left < 0) in.corrupt("its range code ends too early");
  });
  require_used_up(coder, in);
}

}  // namespace kvtrie
