#include "codec/block_decoder.h"

#include <algorithm>
#include <cassert>

#include "codec/float_environment.h"

namespace kvtrie {
namespace {

// The streams are largest beside a block of one row of 4-bit codes, whose 9 bytes for 16 channels
// come with 5 bytes a channel of model.
constexpr size_t kMostStreamBytesPerByte = 10;

RangeDecoder open_range_decoder(ByteReader& in) {
  if (in.remaining() < sizeof(LaneStates) || in.remaining() % 2 != 0) {
    in.corrupt("its range code has an impossible length");
  }
  const ByteView words = in.bytes(in.remaining() - sizeof(LaneStates));
  RangeDecoder coder{
      .states = {}, .words = words.data(), .words_left = static_cast<ptrdiff_t>(words.size() / 2)};
  for (uint32_t& state : coder.states) {
    state = in.u32();
    if (state < kLowestState) in.corrupt("a state of its range code is too low");
  }
  return coder;
}

}  // namespace

void BlockDecoder::decode(const BlockShape& shape, ByteView coded, ByteSpan content) {
  assert(content.size() == shape.size_bytes() && shape.rows > 0 && shape.rows <= kMaxBlockRows);
  const DefaultFloatEnvironment environment;
  ByteReader in(coded, "a block");
  const bool predicted = in.bounded(BlockMethod::kPredicted, "method") == BlockMethod::kPredicted;
  streams_.open(in, kMostStreamBytesPerByte * content.size());
  RangeDecoder coder{};
  if (predicted) {
    coder = open_range_decoder(in);
    read_distances(streams_, shape.rows, distances_);
  }
  in.finish();
  for (size_t p = 0; p < shape.planes.size(); ++p) {
    const ByteSpan plane = content.first(shape.plane_bytes(p));
    content = content.subspan(plane.size());
    if (predicted && shape.planes[p].predictable()) {
      decode_plane(shape.planes[p], shape.rows, coder, plane);
    } else {
      streams_.unspread(plane, plain_spread(shape.planes[p].type));
    }
  }
  streams_.finish();
  const auto at_rest = [](uint32_t state) { return state == kLowestState; };
  if (predicted && (coder.words_left != 0 || !std::ranges::all_of(coder.states, at_rest))) {
    in.corrupt("its range code does not end where it began");
  }
}

void BlockDecoder::decode_plane(PlaneShape shape, size_t rows, RangeDecoder& coder,
                                ByteSpan plane) {
  read_plane_model(streams_, rows, shape.width(), model_);
  values_.reset(shape, rows, *kernels_);
  values_.open_output(plane.data());
  forecaster_.reset(values_, model_, distances_, *kernels_);
  const Spread leftover = leftover_spread(shape.type);
  for (size_t r = 0; r < rows; ++r) {
    if (model_.row_levels[r] == kCopyRow) {
      values_.copy_row(r - distances_[r], r);
      continue;
    }
    if (leftover.taken != 0) {
      streams_.unspread(plane.subspan(r * shape.row_bytes, shape.row_bytes), leftover);
    }
    values_.begin_row(r);
    kernels_->range.decode_row(forecaster_.forecast(r), coder, values_.output_patterns(r));
    values_.end_row(r);
  }
}

}  // namespace kvtrie
