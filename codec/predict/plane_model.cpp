#include "codec/predict/plane_model.h"

#include "codec/kernels/range_coder.h"

namespace kvtrie {

void read_row_levels(StreamReader& in, size_t rows, size_t first_copy,
                     std::vector<int8_t>& levels) {
  in.take_signed(Stream::kRowLevel, rows, levels);
  for (size_t r = 0; r < rows; ++r) {
    const int8_t level = levels[r];
    if (level == kCopyRow ? r < first_copy : level < kLowestRowLevel || level > kHighestRowLevel) {
      fail(ErrorKind::kCorrupt, "a block is malformed: a row's level is out of range");
    }
  }
}

void write_plane_model(const PlaneModel& model, StreamWriter& out) {
  std::vector<uint16_t> folded;
  folded.reserve(model.means.size());
  for (const int16_t mean : model.means)
    folded.push_back(static_cast<uint16_t>(mean * 2 ^ mean >> 15));
  out.put_wide(Stream::kMeanLow, folded);
  out.put(Stream::kChannelLevel, bytes_of(model.levels));
  out.put(Stream::kPreviousGain, bytes_of(model.previous_gains));
  out.put(Stream::kReferenceGain, bytes_of(model.reference_gains));
  out.put(Stream::kRowLevel, bytes_of(model.row_levels));
  out.put(Stream::kPreviousWeight, bytes_of(model.previous_weights));
  out.put(Stream::kReferenceWeight, bytes_of(model.reference_weights));
}

void read_plane_model(StreamReader& in, size_t rows, size_t width, PlaneModel& model) {
  std::vector<uint16_t> folded(width);
  in.take_wide(Stream::kMeanLow, folded);
  model.means.resize(width);
  for (size_t c = 0; c < width; ++c) {
    model.means[c] = static_cast<int16_t>(folded[c] >> 1 ^ -(folded[c] & 1));
  }
  in.take_signed(Stream::kChannelLevel, width, model.levels);
  in.take_signed(Stream::kPreviousGain, width, model.previous_gains);
  in.take_signed(Stream::kReferenceGain, width, model.reference_gains);
  read_row_levels(in, rows, 1, model.row_levels);
  in.take_signed(Stream::kPreviousWeight, rows, model.previous_weights);
  in.take_signed(Stream::kReferenceWeight, rows, model.reference_weights);
}

void write_distances(const Distances& distances, StreamWriter& out) {
  out.put_wide(Stream::kDistanceLow, std::span(distances).subspan(1));
}

void read_distances(StreamReader& in, size_t rows, Distances& distances) {
  distances.assign(rows, 0);
  in.take_wide(Stream::kDistanceLow, std::span(distances).subspan(1));
  for (size_t r = 1; r < rows; ++r) {
    if (distances[r] == 0 || distances[r] > r) {
      fail(ErrorKind::kCorrupt, "a block is malformed: a reference row lies outside it");
    }
  }
}

}  // namespace kvtrie
