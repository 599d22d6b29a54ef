#include "codec/profile/surprise_model.h"

#include <algorithm>
#include <numeric>

#include "codec/predict/plane_model.h"

namespace kvtrie {

void SurpriseModel::levels(const PlanePredictor& plane, const StripFrame& frame,
                           std::vector<int32_t>& levels) const {
  levels.assign(plane.levels.begin(), plane.levels.end());
  // The transform spreads each place's surprise over all of them.
  if (frame.is_transformed()) levels.assign(levels.size(), std::ranges::max(levels));
  for (size_t place = 0; place < levels.size(); ++place)
    levels[place] = std::clamp(levels[place] + level_changes[place], -128, 127);
}

void SurpriseModel::add_means(const PlanePredictor& plane, const StripFrame& frame, size_t strip,
                              float* predictions) const {
  const size_t width = frame.strip_width();
  for (size_t first = 0; first < width; first += kTile) {
    std::array<float, kTile> steps{};
    for (size_t i = 0, place = strip * width + first; i < kTile; ++i, ++place)
      steps[i] = static_cast<float>(means[place]) * mean_step(plane.levels[place]);
    for (size_t slot = 0; slot < frame.slots(); ++slot) {
      for (size_t i = 0; i < kTile; ++i) predictions[slot * width + first + i] += steps[i];
    }
  }
}

StripMix SurpriseModel::mix_of(const References& references, const float* first,
                               const float* surprises) const {
  return {.first = first,
          .surprises = surprises,
          .references = reinterpret_cast<const uint16_t*>(references.data()),
          .first_weights = weights[0].data(),
          .second_weights = weights[1].data()};
}

void SurpriseModel::write(StreamWriter& out) const {
  out.put(Stream::kMeanLow, bytes_of(means));
  out.put(Stream::kChannelLevel, bytes_of(level_changes));
  out.put(Stream::kRowLevel, bytes_of(row_levels));
  out.put(Stream::kPreviousWeight, bytes_of(weights[0]));
  out.put(Stream::kReferenceWeight, bytes_of(weights[1]));
}

void SurpriseModel::read(StreamReader& in, size_t slots, size_t width) {
  in.take_signed(Stream::kMeanLow, width, means);
  in.take_signed(Stream::kChannelLevel, width, level_changes);
  read_row_levels(in, slots, slots, row_levels);
  in.take_signed(Stream::kPreviousWeight, slots, weights[0]);
  in.take_signed(Stream::kReferenceWeight, slots, weights[1]);
}

void write_references(const References& references, StreamWriter& out) {
  std::vector<uint16_t> distances;
  for (size_t slot = kBatchRows; slot < references.size(); ++slot) {
    for (const uint16_t reference : references[slot])
      distances.push_back(static_cast<uint16_t>(slot - reference));
  }
  out.put_wide(Stream::kDistanceLow, distances);
}

void read_references(StreamReader& in, size_t slots, References& references) {
  references.resize(slots);
  for (size_t slot = kBatchRows; slot < slots; ++slot) {
    in.take_wide(Stream::kDistanceLow, references[slot]);
    for (uint16_t& reference : references[slot]) {
      if (reference <= slot % kBatchRows || reference > slot)
        fail(ErrorKind::kCorrupt, "a block is malformed: a reference is in no earlier batch");
      reference = static_cast<uint16_t>(slot - reference);
    }
  }
}

}  // namespace kvtrie
