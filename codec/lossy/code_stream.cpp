#include "codec/lossy/code_stream.h"

#include <algorithm>

#include "codec/block_shape.h"

namespace kvtrie {
namespace {

constexpr size_t kMostHeaderBytes = size_t{1} << 16;

}  // namespace

void CodeStream::write_headers(const Basis& basis, const QuantisedRows& rows, ByteWriter& out) {
  writer_.clear();
  out.varint(rows.gains.size());
  writer_.put(Stream::kReferenceGain, rows.gains);
  const auto put = [&](Stream stream, auto value) {
    writer_.extend(stream, 1)[0] = static_cast<uint8_t>(value);
  };
  for (const QuantisedRow& row : rows.rows) {
    put(Stream::kRowLevel, row.level);
    put(Stream::kByte0, (row.tiles + tile_unit(basis) - 1) / tile_unit(basis));
    put(Stream::kPreviousWeight, row.weights[0]);
    put(Stream::kReferenceWeight, row.weights[1]);
    for (size_t k = 0; k < kReferences; ++k) {
      if (row.weights[k] != 0) writer_.put_wide(Stream::kDistanceLow, {&row.distances[k], 1});
    }
  }
  writer_.write(out, Packing::kCounts);
}

void CodeStream::read_headers(const Basis& basis, ByteReader& in, QuantisedRows& rows) {
  const size_t bands = in.bounded((basis.width() + kBand - 1) / kBand, "band count");
  reader_.open(in, kMostHeaderBytes);
  const ByteView gains = reader_.take(Stream::kReferenceGain, bands);
  rows.gains.assign(gains.begin(), gains.end());
  const auto take = [&](Stream stream) { return reader_.take(stream, 1)[0]; };
  size_t codes = 0;
  for (size_t r = 0; r < rows.rows.size(); ++r) {
    QuantisedRow& row = rows.rows[r];
    row.level = static_cast<int8_t>(take(Stream::kRowLevel));
    row.tiles =
        std::min(take(Stream::kByte0) * tile_unit(basis), static_cast<uint32_t>(basis.tiles()));
    row.weights = {static_cast<int8_t>(take(Stream::kPreviousWeight)),
                   static_cast<int8_t>(take(Stream::kReferenceWeight))};
    for (size_t k = 0; k < kReferences; ++k) {
      if (row.weights[k] == 0) continue;
      reader_.take_wide(Stream::kDistanceLow, {&row.distances[k], 1});
      if (row.distances[k] == 0 || row.distances[k] >= r)
        in.corrupt("a reference is no earlier row");
    }
    codes += row.width();
  }
  reader_.finish();
  rows.codes.resize(codes);
}

ByteView CodeStream::write(const LoadedBasis& basis, const QuantisedRows& rows) {
  bytes_.clear();
  ByteWriter out(bytes_);
  if (rows.is_quick) out.varint(static_cast<uint32_t>(BlockMethod::kQuick));
  write_headers(basis, rows, out);
  rows.is_quick ? bands_.write(basis, rows, out) : tiles_.write(basis, rows, out);
  return bytes_;
}

void CodeStream::read(const LoadedBasis& basis, ByteView coded, size_t count, QuantisedRows& rows) {
  ByteReader in(coded, "a block");
  rows.is_quick = is_quick_block(coded);
  if (rows.is_quick) in.varint();
  rows.rows.assign(count + 1, {});
  read_headers(basis, in, rows);
  rows.is_quick ? bands_.read(basis, in, rows) : tiles_.read(basis, in, rows);
}

}  // namespace kvtrie
