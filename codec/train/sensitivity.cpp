#include "codec/train/sensitivity.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kvtrie {
namespace {

// These are added to how much a direction matters, as a share of its head's mean, and to a head, as
// a share of the mean of all K or all V. Other text wakes heads that the training text left asleep.
constexpr double kLeastDirection = 0.15;
constexpr double kLeastHead = 0.15;

}  // namespace

Sensitivity::Sensitivity(std::span<const BasisPlane> planes, std::span<const TrainedPlane> roles,
                         Ages ages)
    : ages_(ages), first_heads_{0} {
  for (const BasisPlane& plane : planes) {
    heads_.insert(heads_.end(), plane.width() / plane.head,
                  {.size = plane.head,
                   .is_key = roles[plane.index].is_key,
                   .directions = std::vector<float>(plane.head * plane.head)});
    first_heads_.push_back(heads_.size());
  }
}

void Sensitivity::add(size_t plane, std::span<const float> gradient, const LinearAlgebra& algebra) {
  const std::span<Head> heads =
      std::span(heads_).subspan(first_heads_[plane], first_heads_[plane + 1] - first_heads_[plane]);
  const size_t size = heads.front().size;
  const size_t width = heads.size() * size;
  const size_t rows = gradient.size() / width;
  const size_t end_age = std::min<size_t>(ages_.end, rows - std::min<size_t>(rows, kSinkRows));
  std::vector<float> scaled;
  for (size_t h = 0; h < heads.size(); ++h) {
    scaled.clear();
    for (size_t age = ages_.first; age < end_age; ++age) {
      const std::span row = gradient.subspan((rows - 1 - age) * width + h * size, size);
      const double energy = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
      if (!(energy > 0) || !std::isfinite(energy)) continue;
      // Among recent rows the youngest would drown the rest, and they get finer steps anyway.
      const double weight = ages_.end == UINT32_MAX ? 1 : age_weight(age);
      heads[h].energy += weight * energy;
      heads[h].weight += weight;
      // A hundredth of the rows have most of the energy. For the directions they are toned down,
      // or those would fit these few rows and no others.
      const auto factor = static_cast<float>(std::sqrt(weight / std::sqrt(energy)));
      for (const float value : row) scaled.push_back(value * factor);
    }
    if (scaled.empty()) continue;
    algebra.multiply({.rows = size, .depth = scaled.size() / size, .columns = size},
                     {.first = scaled.data(), .stride = size, .transposed = true},
                     {.first = scaled.data(), .stride = size},
                     {.first = heads[h].directions.data(), .stride = size}, true);
  }
}

void Sensitivity::set(size_t head, double energy, std::span<const float> place_weights) {
  Head& target = heads_[head];
  target.energy = energy;
  target.weight = 1;
  for (size_t i = 0; i < target.size; ++i)
    target.directions[i * (target.size + 1)] = place_weights[i];
}

bool Sensitivity::is_measured() const {
  return std::ranges::any_of(heads_, [](const Head& head) { return head.energy > 0; });
}

void Sensitivity::shape(std::span<BasisPlane> planes, double unit,
                        const LinearAlgebra& algebra) const {
  std::array<double, 2> sums{};
  std::array<double, 2> counts{};
  for (const Head& head : heads_) {
    sums[head.is_key ? 1 : 0] += head.mean_energy();
    ++counts[head.is_key ? 1 : 0];
  }
  for (size_t p = 0; p < planes.size(); ++p) {
    planes[p].shapes.clear();
    for (size_t h = first_heads_[p]; h < first_heads_[p + 1]; ++h) {
      const Head& head = heads_[h];
      const auto size = static_cast<double>(head.size);
      double trace = 0;
      for (size_t i = 0; i < head.size; ++i) trace += head.directions[i * (head.size + 1)];
      std::vector<double> metric(head.directions.begin(), head.directions.end());
      for (double& value : metric) value = trace > 0 ? value * size / trace : 0;
      for (size_t i = 0; i < head.size; ++i) metric[i * (head.size + 1)] += kLeastDirection;
      const double least = kLeastHead * sums[head.is_key ? 1 : 0] / counts[head.is_key ? 1 : 0];
      const double scale =
          std::clamp(1 / (unit * std::sqrt((head.mean_energy() + least) / size)), 0x1p-24, 0x1p24);
      for (const double value : algebra.inverse_root(metric, head.size))
        planes[p].shapes.push_back(static_cast<float>(value * scale));
    }
  }
}

double Sensitivity::relative_energy(const Probe& probe, size_t row,
                                    std::span<const double> shares) const {
  double sum = 0;
  for (size_t h = 0; h < heads_.size(); ++h) {
    if (heads_[h].energy > 0)
      sum += shares[h] * probe.energies[row * heads_.size() + h] / heads_[h].mean_energy();
  }
  return sum;
}

}  // namespace kvtrie
