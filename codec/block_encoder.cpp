#include "codec/block_encoder.h"

#include <algorithm>
#include <cassert>

#include "codec/entropy/paired_plane.h"
#include "codec/float_environment.h"
#include "codec/predict/near_copy_fitter.h"
#include "codec/predict/reference_rows.h"

namespace kvtrie {
namespace {

// Prediction takes real caches to 0.6-0.93 of their size. A block that does worse is tiny, or is
// noise, or is data of another kind, on which zstd may win.
constexpr double kUsualRatio = 0.95;
// zstd alone takes real FP8 rows to 0.7-0.82, so it also wins on their blocks of a few rows.
constexpr double kUsualFp8Ratio = 0.8;

// A smaller block takes hardly any time as a predicted one, which has half as many states to store.
constexpr size_t kLeastQuickBytes = 128 << 10;
constexpr uint32_t kLeastQuickRows = 16;
// Rows with more escapes than this share have zeros, or values that are known nearly to the last
// bit. A model's first layer, in a block with several others, stays below it.
constexpr double kMostEscapedShare = 0.05;
// A quick value has at most 256 buckets between it and 0. These keep the grid that coarse: the
// first for a channel with a large mean, and the second for a row that is predicted very well.
constexpr float kLeastQuickScaleOverMean = 0x1p-6F;
constexpr int8_t kLowestQuickRowLevel = -16;

double usual_ratio(const BlockShape& shape) {
  return std::ranges::any_of(shape.planes, is_fp8, &PlaneShape::type) ? kUsualFp8Ratio
                                                                      : kUsualRatio;
}

}  // namespace

ByteView BlockEncoder::encode(const BlockShape& shape, ByteView content, const BlockAids& aids,
                              Effort effort) {
  assert(content.size() == shape.size_bytes() && shape.rows > 0 && shape.rows <= kMaxBlockRows);
  assert(aids.history == nullptr || std::ranges::all_of(shape.planes, &PlaneShape::predictable));
  const DefaultFloatEnvironment environment;
  shape_ = shape;
  content_ = content;
  best_.clear();
  const bool predictable = std::ranges::any_of(shape.planes, &PlaneShape::predictable);
  if (predictable && effort == Effort::kFastest && aids.history == nullptr && aids.base.empty()) {
    encode_plain(
        std::ranges::all_of(shape.planes, can_pair) ? BlockMethod::kPaired : BlockMethod::kPlain,
        Packing::kCountsOrRaw);
    return best_;
  }
  if (predictable) {
    planes_ = load_planes(content, plane_store_);
    const bool may_be_quick = effort == Effort::kQuick && aids.history == nullptr &&
                              aids.base.empty() && content.size() >= kLeastQuickBytes &&
                              shape.rows >= kLeastQuickRows &&
                              std::ranges::all_of(shape.planes, can_be_quick);
    if (!may_be_quick || !encode_quick()) encode_predicted();
    if (aids.history != nullptr) encode_profiled(*aids.history);
    if (!aids.base.empty()) encode_near_copy(aids.base);
  }
  if (!predictable || static_cast<double>(best_.size()) >=
                          usual_ratio(shape) * static_cast<double>(content.size())) {
    encode_plain(BlockMethod::kPlain, Packing::kMatches);
  }
  return best_;
}

void BlockEncoder::finish(BlockMethod method, const uint16_t* end_of_words, ByteView states,
                          Packing packing) {
  candidate_.clear();
  ByteWriter out(candidate_);
  out.varint(static_cast<uint32_t>(method));
  streams_.write(out, packing);
  if (end_of_words != nullptr) out.bytes(bytes_of(std::span(words_, end_of_words)));
  out.bytes(states);
  if (best_.empty() || candidate_.size() < best_.size()) std::swap(best_, candidate_);
}

void BlockEncoder::encode_plain(BlockMethod method, Packing packing) {
  streams_.clear();
  for (size_t p = 0, at = 0; p < shape_.planes.size(); at += shape_.plane_bytes(p++)) {
    const ByteView plane = content_.subspan(at, shape_.plane_bytes(p));
    if (method == BlockMethod::kPaired) write_paired(plane, *kernels_, streams_);
    if (method == BlockMethod::kPlain) streams_.spread(plane, plain_spread(shape_.planes[p].type));
  }
  finish(method, nullptr, {}, packing);
}

std::span<const PlaneValues> BlockEncoder::load_planes(ByteView content,
                                                       std::vector<PlaneValues>& planes) {
  size_t count = 0;
  for (size_t p = 0, at = 0; p < shape_.planes.size(); at += shape_.plane_bytes(p++)) {
    if (!shape_.planes[p].predictable()) continue;
    if (planes.size() == count) planes.emplace_back();
    planes[count].reset(shape_.planes[p], shape_.rows, *kernels_);
    planes[count++].load_plane(&content[at]);
  }
  return std::span(planes).first(count);
}

RangeEncoder BlockEncoder::begin_range_code() {
  streams_.clear();
  size_t values = 0;
  for (const PlaneValues& plane : planes_) values += plane.width() * shape_.rows;
  RangeEncoder coder{.states = {}, .next_word = word_store_.take(2 * values + kLanes).data()};
  coder.states.fill(kLowestState);
  words_ = coder.next_word;
  return coder;
}

template <class Write>
void BlockEncoder::write_planes(const Write& write) {
  for (size_t p = 0, at = 0, count = 0; p < shape_.planes.size(); at += shape_.plane_bytes(p++)) {
    if (shape_.planes[p].predictable()) {
      write(count++);
    } else {
      streams_.spread(content_.subspan(at, shape_.plane_bytes(p)),
                      plain_spread(shape_.planes[p].type));
    }
  }
}

void BlockEncoder::write_leftovers(const PlaneValues& plane, std::span<const int8_t> row_levels,
                                   const PlaneValues* base) {
  const Spread leftover = leftover_spread(plane.shape().type);
  Bytes row;
  for (size_t r = 0; r < plane.rows() && leftover.taken != 0; ++r) {
    if (row_levels[r] == kCopyRow) continue;
    row.assign(plane.row_bytes(r), plane.row_bytes(r + 1));
    if (base != nullptr) flip_leftovers(row, base->row_bytes(r), leftover);
    streams_.spread(row, leftover);
  }
}

bool BlockEncoder::encode_quick() {
  const RangeEncoder start = begin_range_code();
  QuickEncoder coder{.states = {.offsets = start.states, .tails = start.states},
                     .next_word = start.next_word,
                     .escapes = 0};
  const Distances distances = find_reference_rows(planes_, *kernels_);
  models_.resize(std::max(models_.size(), planes_.size()));
  double most_escapes = 0;
  for (const PlaneValues& plane : planes_)
    most_escapes += kMostEscapedShare * static_cast<double>(plane.width() * shape_.rows);
  for (size_t p = planes_.size(); p-- > 0;) {
    fitter_.fit(planes_[p], distances, *kernels_, models_[p], kLeastQuickScaleOverMean);
    for (int8_t& level : models_[p].row_levels) {
      if (level == kCopyRow || level >= kLowestQuickRowLevel) continue;
      level = kLowestQuickRowLevel;
      coder.escapes += planes_[p].width();  // Such a row wastes about as much.
    }
    quick_.reset(planes_[p].shape(), models_[p], distances, *kernels_);
    if (!quick_.encode(planes_[p].row_bytes(0), coder) ||
        static_cast<double>(coder.escapes) > most_escapes)
      return false;
  }
  write_distances(distances, streams_);
  write_planes([&](size_t p) {
    write_plane_model(models_[p], streams_);
    write_leftovers(planes_[p], models_[p].row_levels, nullptr);
  });
  finish(BlockMethod::kQuick, coder.next_word, bytes_of(std::span(&coder.states, 1)),
         Packing::kCounts);
  return true;
}

void BlockEncoder::encode_predicted() {
  RangeEncoder coder = begin_range_code();
  const Distances distances = find_reference_rows(planes_, *kernels_);
  models_.resize(std::max(models_.size(), planes_.size()));
  for (size_t p = planes_.size(); p-- > 0;) {
    fitter_.fit(planes_[p], distances, *kernels_, models_[p]);
    forecaster_.reset(planes_[p], models_[p], distances, *kernels_);
    for (size_t r = shape_.rows; r-- > 0;) {
      if (models_[p].row_levels[r] == kCopyRow) continue;
      kernels_->range.encode_row(forecaster_.forecast(r), planes_[p].patterns(r), coder);
    }
  }
  write_distances(distances, streams_);
  write_planes([&](size_t p) {
    write_plane_model(models_[p], streams_);
    write_leftovers(planes_[p], models_[p].row_levels, nullptr);
  });
  finish(BlockMethod::kPredicted, coder.next_word, bytes_of(coder.states));
}

void BlockEncoder::encode_profiled(LayerHistory& history) {
  RangeEncoder coder = begin_range_code();
  profiled_.encode(planes_, history, *kernels_, streams_, coder);
  write_planes([&](size_t p) {
    profiled_.model(p).write(streams_);
    write_leftovers(planes_[p], profiled_.model(p).row_levels, nullptr);
  });
  finish(BlockMethod::kProfiled, coder.next_word, bytes_of(coder.states));
}

void BlockEncoder::encode_near_copy(ByteView base) {
  RangeEncoder coder = begin_range_code();
  const std::span<const PlaneValues> bases = load_planes(base, base_store_);
  std::vector<NearCopyModel> models(planes_.size());
  for (size_t p = planes_.size(); p-- > 0;) {
    models[p] = fit_near_copy(planes_[p], bases[p], sizes_);
    near_forecaster_.reset(planes_[p], bases[p], models[p], *kernels_);
    for (size_t r = shape_.rows; r-- > 0;) {
      if (models[p].row_levels[r] == kCopyRow) continue;
      kernels_->range.encode_row(near_forecaster_.forecast(r), planes_[p].patterns(r), coder);
    }
  }
  write_planes([&](size_t p) {
    models[p].write(streams_);
    write_leftovers(planes_[p], models[p].row_levels, &bases[p]);
  });
  finish(BlockMethod::kNearCopy, coder.next_word, bytes_of(coder.states));
}

}  // namespace kvtrie
