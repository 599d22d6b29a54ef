#include "codec/train/row_moments.h"

#include <algorithm>
#include <cmath>

#include "codec/kernels/targets.h"

namespace kvtrie {

RowMoments::RowMoments(std::span<const BasisPlane> planes, std::span<const TrainedPlane> roles) {
  for (const BasisPlane& plane : planes) {
    const bool is_key = roles[plane.index].is_key;
    for (size_t first = 0; is_key && first < plane.width(); first += plane.head)
      key_heads_.emplace_back(is_key_.size() + first, plane.head);
    is_key_.insert(is_key_.end(), plane.width(), is_key);
  }
  sums_ = squares_ = sink_sums_ = std::vector<double>(is_key_.size());
}

void RowMoments::add_sink(std::span<const float> row) {
  std::ranges::transform(sink_sums_, row, sink_sums_.begin(), std::plus());
  ++sinks_;
}

void RowMoments::add(std::span<const float> rows) {
  for (; !rows.empty(); rows = rows.subspan(sums_.size()), ++rows_) {
    for (size_t place = 0; place < sums_.size(); ++place) {
      sums_[place] += rows[place];
      squares_[place] += double{rows[place]} * rows[place];
    }
  }
}

double RowMoments::variance(size_t first, size_t count) const {
  double sum = 0;
  for (size_t place = first; place < first + count; ++place)
    sum += std::max(mean_square(place) - mean(place) * mean(place), 0.0);
  return sum / static_cast<double>(count);
}

std::vector<float> RowMoments::place_weights(size_t first, size_t count) const {
  std::vector<float> weights(count, 1);
  for (size_t i = 0; i < count && is_key_[first]; i += 2) {
    weights[i] = weights[i + 1] =
        static_cast<float>(std::sqrt(mean_square(first + i) + mean_square(first + i + 1)));
  }
  return weights;
}

// Each head has about an equal say.
void RowMoments::aim_at_sink() {
  direction_.assign(sums_.size(), 0);
  for (const auto& [first, size] : key_heads_) {
    const auto gap = [&](size_t place) { return sink_sums_[place] / sinks_ - mean(place); };
    double length = 0;
    for (size_t place = first; place < first + size && sinks_ != 0; ++place)
      length += gap(place) * gap(place);
    for (size_t place = first; place < first + size && length > 0; ++place) {
      const double spread = variance(place, 1);
      direction_[place] =
          spread > 0 ? static_cast<float>(gap(place) / std::sqrt(spread * length)) : 0;
    }
  }
}

void RowMoments::scale_likeness(std::span<const float> rows) {
  if (direction_.empty()) aim_at_sink();
  for (; !rows.empty(); rows = rows.subspan(direction_.size())) {
    const double score =
        default_kernels().loops.dot(rows.data(), direction_.data(), direction_.size());
    scores_ = {scores_[0] + 1, scores_[1] + score, scores_[2] + score * score};
  }
}

std::vector<float> RowMoments::likeness(std::span<const float> rows) const {
  std::vector<float> result(rows.size() / sums_.size());
  const double usual = scores_[1] / std::max(scores_[0], 1.0);
  const double spread = std::sqrt(scores_[2] / std::max(scores_[0], 1.0) - usual * usual);
  for (size_t r = 0; r < result.size() && spread > 0; ++r) {
    const double score =
        default_kernels().loops.dot(&rows[r * sums_.size()], direction_.data(), sums_.size());
    result[r] = static_cast<float>((score - usual) / spread);
  }
  return result;
}

}  // namespace kvtrie
