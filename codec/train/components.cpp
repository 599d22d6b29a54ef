#include "codec/train/components.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "codec/kernels/transform.h"

namespace kvtrie {
namespace {

// No component is taken to be weaker than this level, even if the rows were too few to show it.
constexpr int kLeastSpread = -64;

TileMatrix tile_matrix(std::span<const float> vectors, size_t width) {
  TileMatrix matrix{.tiles = static_cast<uint32_t>(width / kTile),
                    .weights = AlignedVector<int16_t>(vectors.size())};
  for (size_t input = 0; input < width; ++input) {
    for (size_t output = 0; output < width; ++output) {
      matrix.at(input, output) =
          static_cast<int16_t>(std::lrint(vectors[input * width + output] * (1 << kWeightBits)));
    }
  }
  return matrix;
}

// Returns which of the lists, each of which is in falling order, begins with the strongest tile.
size_t strongest(std::span<const std::span<const float>> lists) {
  const auto strength = [](std::span<const float> list) {
    return list.empty() ? -1 : list[kTile / 2];
  };
  return static_cast<size_t>(std::ranges::max_element(lists, {}, strength) - lists.begin());
}

}  // namespace

Components::Components(std::vector<BasisPlane>& planes, const ComponentPlan& plan,
                       const RowPass& pass, const LinearAlgebra& algebra)
    : planes_(planes), algebra_(algebra) {
  for (const BasisPlane& plane : planes)
    inverses_.push_back(invert_shapes(plane.shapes, plane.head));
  for (const uint32_t tiles : plan.group_tiles) {
    groups_.push_back({.first = width_, .width = tiles * kTile});
    width_ += tiles * kTile;
  }
  fit_groups(pass);
  if (groups_.size() > 1)
    fit_joint(pass, std::min<size_t>(plan.most_joined, rows_ / kRowsForEachJoined / kTile));
}

void Components::weigh(std::span<float> rows) {
  scratch_.assign(rows.begin(), rows.end());
  for (size_t p = 0, place = 0; p < planes_.size(); ++p) {
    const size_t head = planes_[p].head;
    for (size_t first = 0; first < planes_[p].width(); first += head, place += head) {
      algebra_.multiply({.rows = rows.size() / width_, .depth = head, .columns = head},
                        {.first = &scratch_[place], .stride = width_},
                        {.first = &inverses_[p][first * head], .stride = head},
                        {.first = &rows[place], .stride = width_}, false);
    }
  }
}

void Components::add_products(const float* rows, size_t count, size_t stride, Group& group) const {
  group.vectors.resize(group.width * group.width);
  algebra_.multiply({.rows = group.width, .depth = count, .columns = group.width},
                    {.first = rows, .stride = stride, .transposed = true},
                    {.first = rows, .stride = stride},
                    {.first = group.vectors.data(), .stride = group.width}, true);
}

void Components::diagonalise(Group& group, std::span<const double> means) const {
  for (size_t a = 0; a < group.width; ++a) {
    for (size_t b = 0; b < group.width; ++b) {
      float& product = group.vectors[a * group.width + b];
      product = static_cast<float>(product / static_cast<double>(rows_) - means[a] * means[b]);
    }
  }
  group.variances = algebra_.diagonalise(group.vectors, group.width);
  for (float& variance : group.variances) variance = std::max(variance, 0.0F);
}

void Components::fit_groups(const RowPass& pass) {
  std::vector<double> natural_means(width_);
  std::vector<double> means(width_);
  const auto add_rows = [&](std::span<const float> rows, std::vector<double>& sums) {
    for (; !rows.empty(); rows = rows.subspan(width_))
      std::transform(sums.begin(), sums.end(), rows.begin(), sums.begin(), std::plus());
  };
  pass([&](std::span<float> rows) {
    rows_ += rows.size() / width_;
    add_rows(rows, natural_means);
    weigh(rows);
    add_rows(rows, means);
    for (Group& group : groups_)
      add_products(&rows[group.first], rows.size() / width_, width_, group);
  });
  if (rows_ == 0) fail(ErrorKind::kUnsupported, "there are no ordinary rows to fit");
  for (double& mean : means) mean /= static_cast<double>(rows_);
  for (Group& group : groups_) diagonalise(group, std::span(means).subspan(group.first));
  size_t place = 0;
  for (BasisPlane& plane : planes_) {
    for (float& mean : plane.means)
      mean += static_cast<float>(natural_means[place++] / static_cast<double>(rows_));
  }
}

void Components::fit_joint(const RowPass& pass, size_t most_tiles) {
  std::vector<std::span<const float>> left;
  left.reserve(groups_.size());
  for (const Group& group : groups_) left.emplace_back(group.variances);
  for (; joint_.width < std::min(most_tiles * kTile, width_ / 2); joint_.width += kTile) {
    const size_t g = strongest(left);
    left[g] = left[g].subspan(kTile);
    groups_[g].joined += kTile;
  }
  if (joint_.width == 0) return;
  std::vector<float> joined;
  pass([&](std::span<float> rows) {
    const size_t count = rows.size() / width_;
    weigh(rows);
    joined.resize(count * joint_.width);
    size_t first = 0;
    for (const Group& group : groups_) {
      if (group.joined == 0) continue;
      algebra_.multiply({.rows = count, .depth = group.width, .columns = group.joined},
                        {.first = &rows[group.first], .stride = width_},
                        {.first = group.vectors.data(), .stride = group.width, .transposed = true},
                        {.first = &joined[first], .stride = joint_.width}, false);
      first += group.joined;
    }
    add_products(joined.data(), count, joint_.width, joint_);
  });
  diagonalise(joint_, std::vector<double>(joint_.width));
}

std::vector<std::span<const float>> Components::chain_variances() const {
  std::vector<std::span<const float>> chains{joint_.variances};
  for (const Group& group : groups_)
    chains.push_back(std::span(group.variances).subspan(group.joined));
  return chains;
}

double Components::step_for(double bits) const {
  double low = -40;
  double high = 40;
  while (high - low > 0.01) {
    const double middle = (low + high) / 2;
    const double error = std::exp2(2 * middle) / 12;
    double spent = 0;
    for (const std::span<const float> chain : chain_variances()) {
      for (const float variance : chain)
        spent += variance > error ? std::log2(variance / error) / 2 : 0;
    }
    (spent > bits * static_cast<double>(width_) ? low : high) = middle;
  }
  return std::exp2(low);
}

std::vector<double> Components::error_shares(double step) const {
  std::vector<double> errors(width_);
  for (const Group& group : groups_) {
    for (size_t c = 0; c < group.width; ++c) {
      const double error = std::min<double>(group.variances[c], step * step / 8);
      const float* const vector = &group.vectors[c * group.width];
      for (size_t i = 0; i < group.width; ++i)
        errors[group.first + i] += error * vector[i] * vector[i];
    }
  }
  const double total = std::reduce(errors.begin(), errors.end(), 1e-300);
  std::vector<double> shares;
  const double* error = errors.data();
  for (const BasisPlane& plane : planes_) {
    for (size_t first = 0; first < plane.width(); first += plane.head, error += plane.head)
      shares.push_back(std::reduce(error, error + plane.head) / total);
  }
  return shares;
}

void Components::fill(Basis& basis, double step) const {
  for (const Group& group : groups_) {
    basis.groups.push_back({.matrix = tile_matrix(group.vectors, group.width),
                            .joined = static_cast<uint32_t>(group.joined / kTile)});
  }
  basis.joint = tile_matrix(joint_.vectors, joint_.width);
  for (std::vector<std::span<const float>> left = chain_variances(); basis.width() < width_;) {
    const size_t chain = strongest(left);
    basis.chains.push_back(static_cast<uint16_t>(chain));
    for (const float variance : left[chain].first(kTile)) {
      const double level =
          std::clamp<double>(4 * std::log2(variance / (step * step)), kLeastSpread, INT8_MAX);
      basis.spreads.push_back(static_cast<int8_t>(std::lround(level)));
    }
    left[chain] = left[chain].subspan(kTile);
  }
}

}  // namespace kvtrie
