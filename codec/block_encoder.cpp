#include "codec/block_encoder.h"

#include <algorithm>
#include <cassert>

#include "codec/float_environment.h"
#include "codec/predict/reference_rows.h"

namespace kvtrie {
namespace {

// Prediction takes real caches to 0.6-0.93 of their size. A block that does worse is tiny, or is
// noise, or is data of another kind, on which zstd may win.
constexpr double kUsualRatio = 0.95;

}  // namespace

ByteView BlockEncoder::encode(const BlockShape& shape, ByteView content) {
  assert(content.size() == shape.size_bytes() && shape.rows > 0 && shape.rows <= kMaxBlockRows);
  const bool predictable = std::ranges::any_of(shape.planes, &PlaneShape::predictable);
  if (predictable) {
    encode_predicted(shape, content);
    if (static_cast<double>(predicted_.size()) <
        kUsualRatio * static_cast<double>(content.size())) {
      return predicted_;
    }
  }
  encode_plain(shape, content);
  return predictable && predicted_.size() < plain_.size() ? predicted_ : plain_;
}

void BlockEncoder::encode_plain(const BlockShape& shape, ByteView content) {
  streams_.clear();
  for (size_t p = 0; p < shape.planes.size(); ++p) {
    streams_.spread(content.first(shape.plane_bytes(p)), plain_spread(shape.planes[p].type));
    content = content.subspan(shape.plane_bytes(p));
  }
  plain_.clear();
  ByteWriter out(plain_);
  out.u8(static_cast<uint8_t>(BlockMethod::kPlain));
  streams_.write(out);
}

std::span<const PlaneValues> BlockEncoder::load_planes(const BlockShape& shape, ByteView content) {
  size_t count = 0;
  for (size_t p = 0; p < shape.planes.size(); ++p) {
    if (shape.planes[p].predictable()) {
      if (planes_.size() == count) planes_.emplace_back();
      planes_[count].reset(shape.planes[p], shape.rows, *kernels_);
      planes_[count++].load_plane(content.data());
    }
    content = content.subspan(shape.plane_bytes(p));
  }
  return std::span(planes_).first(count);
}

void BlockEncoder::write_streams(const BlockShape& shape, ByteView content,
                                 const Distances& distances) {
  streams_.clear();
  write_distances(distances, streams_);
  const PlaneModel* model = models_.data();
  for (size_t p = 0; p < shape.planes.size(); ++p) {
    const PlaneShape plane = shape.planes[p];
    if (plane.predictable()) {
      write_plane_model(*model, streams_);
      const Spread leftover = leftover_spread(plane.type);
      for (size_t r = 0; r < shape.rows && leftover.taken != 0; ++r) {
        if (model->row_levels[r] == kCopyRow) continue;
        streams_.spread(content.subspan(r * plane.row_bytes, plane.row_bytes), leftover);
      }
      ++model;
    } else {
      streams_.spread(content.first(shape.plane_bytes(p)), plain_spread(plane.type));
    }
    content = content.subspan(shape.plane_bytes(p));
  }
}

void BlockEncoder::encode_predicted(const BlockShape& shape, ByteView content) {
  const DefaultFloatEnvironment environment;
  const std::span<const PlaneValues> planes = load_planes(shape, content);
  const Distances distances = find_reference_rows(planes, *kernels_);
  size_t values = 0;
  for (const PlaneValues& plane : planes) values += plane.width() * shape.rows;
  const std::span<uint16_t> words = words_.take(2 * values + kLanes);
  RangeEncoder coder{.states = {}, .next_word = words.data()};
  coder.states.fill(kLowestState);
  models_.resize(std::max(models_.size(), planes.size()));
  for (size_t p = planes.size(); p-- > 0;) {
    fitter_.fit(planes[p], distances, *kernels_, models_[p]);
    forecaster_.reset(planes[p], models_[p], distances, *kernels_);
    for (size_t r = shape.rows; r-- > 0;) {
      if (models_[p].row_levels[r] == kCopyRow) continue;
      kernels_->range.encode_row(forecaster_.forecast(r), planes[p].patterns(r), coder);
    }
  }
  write_streams(shape, content, distances);
  predicted_.clear();
  ByteWriter out(predicted_);
  out.u8(static_cast<uint8_t>(BlockMethod::kPredicted));
  streams_.write(out);
  out.bytes(bytes_of(std::span(words.data(), coder.next_word)));
  out.bytes(bytes_of(coder.states));
}

}  // namespace kvtrie
