#include "codec/train/components.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "codec/kernels/transform.h"
#include "codec/train/strongest_components.h"

namespace kvtrie {
namespace {

// No component is taken to be weaker than this level, even if the rows were too few to show it.
constexpr int kLeastSpread = -64;
// One pass sums this many products at most, which take 768 MiB.
constexpr size_t kMostProducts = size_t{192} << 20;
// A batch is large enough once it has this many rows, or values.
constexpr size_t kBatchOfRows = 256;
constexpr size_t kBatchOfValues = 24'000'000;
// A group of a wide basis may keep this many times the mean number of components, and needs this
// many rows for each. The same number of rows bounds any one matrix that joins others.
constexpr double kMostKeptFactor = 1.3;
constexpr size_t kRowsForEachKept = 4;
// A wide basis rounds the weights of each stage to this fraction of their usual size. The later
// stages carry stronger components, and have fewer weights.
constexpr std::array kWeightFractions{16, 48, 128};
// Those rounded weights leave about this share of a place's variance in its residual.
constexpr float kRoundedShare = 0x1p-10F;

BasisMatrix matrix_of(std::span<const float> vectors, size_t width, uint8_t scale) {
  BasisMatrix matrix;
  matrix.inputs = static_cast<uint32_t>(vectors.size() / std::max<size_t>(width, 1) / kTile);
  matrix.outputs = static_cast<uint32_t>(width / kTile);
  matrix.scale = scale;
  matrix.weights.resize(vectors.size());
  const float factor = static_cast<float>(1 << kWeightBits) / static_cast<float>(scale);
  for (size_t input = 0; input < matrix.inputs * kTile; ++input) {
    for (size_t output = 0; output < width; ++output) {
      matrix.at(input, output) =
          static_cast<int16_t>(scale * std::lrint(vectors[input * width + output] * factor));
    }
  }
  return matrix;
}

// Returns the number of its list for each tile of all the lists, the strongest first. A list of
// several tiles must be in falling order.
std::vector<size_t> tiles_by_strength(std::span<const std::span<const float>> lists) {
  std::vector<std::pair<float, size_t>> tiles;
  for (size_t l = 0; l < lists.size(); ++l) {
    for (size_t first = 0; first < lists[l].size(); first += kTile)
      tiles.emplace_back(std::accumulate(&lists[l][first], &lists[l][first] + kTile, 0.0F), l);
  }
  std::ranges::stable_sort(tiles, std::greater(), &std::pair<float, size_t>::first);
  std::vector<size_t> order(tiles.size());
  std::ranges::transform(tiles, order.begin(), &std::pair<float, size_t>::second);
  return order;
}

template <class Stage>
std::vector<size_t> tiles_of_stage(const Stage& stage) {
  std::vector<std::span<const float>> lists;
  lists.reserve(stage.size());
  for (const auto& node : stage) lists.emplace_back(node.variances);
  return tiles_by_strength(lists);
}

}  // namespace

Components::Components(std::vector<BasisPlane>& planes, const BasisPlan& plan, const RowPass& pass,
                       const LinearAlgebra& algebra)
    : planes_(planes), algebra_(algebra), layout_(plan.layout), stages_(1) {
  for (const BasisPlane& plane : planes)
    inverses_.push_back(invert_shapes(plane.shapes, plane.head));
  for (const uint32_t tiles : plan.group_tiles) {
    stages_[0].push_back({.first = width_, .width = tiles * kTile});
    width_ += tiles * kTile;
  }
  take_moments(pass);
  if (layout_ == BasisLayout::kWide) {
    const auto most_tiles =
        static_cast<size_t>(std::ceil(kMostKeptFactor * static_cast<double>(plan.kept_tiles) /
                                      static_cast<double>(plan.group_tiles.size())));
    fit_stage(pass, kTile * std::min(most_tiles, rows_ / kRowsForEachKept / kTile));
    truncate_groups(plan.kept_tiles);
  } else {
    fit_stage(pass, SIZE_MAX);
  }
  for (const JoinPlan& join : plan.joins) {
    if (add_stage(join)) fit_stage(pass, SIZE_MAX);
  }
  scratch_ = {};
}

void Components::weigh(std::span<float> rows) {
  const size_t count = rows.size() / width_;
  std::vector<float>& natural = scratch_[0];
  for (size_t p = 0, place = 0; p < planes_.size(); ++p) {
    const size_t head = planes_[p].head;
    natural.resize(count * head);
    for (size_t first = 0; first < planes_[p].width(); first += head, place += head) {
      for (size_t r = 0; r < count; ++r)
        std::copy_n(&rows[r * width_ + place], head, &natural[r * head]);
      algebra_.multiply({.rows = count, .depth = head, .columns = head},
                        {.first = natural.data(), .stride = head},
                        {.first = &inverses_[p][first * head], .stride = head},
                        {.first = &rows[place], .stride = width_}, false);
    }
  }
}

void Components::pass_weighted(const RowPass& pass,
                               const std::function<void(std::span<float>)>& visit) {
  std::vector<float> batch;
  pass([&](std::span<float> rows) {
    weigh(rows);
    batch.insert(batch.end(), rows.begin(), rows.end());
    if (batch.size() < std::min(kBatchOfRows * width_, kBatchOfValues)) return;
    visit(batch);
    batch.clear();
  });
  if (!batch.empty()) visit(batch);
}

// Counts the rows and centres them. Until components are taken from it, the residual is all of a
// wide basis's variance.
void Components::take_moments(const RowPass& pass) {
  std::vector<double> means(width_);
  std::vector<double> sums(layout_ == BasisLayout::kWide ? width_ : 0);  // of the weighted rows
  std::vector<double> squares(sums.size());
  pass([&](std::span<float> rows) {
    rows_ += rows.size() / width_;
    for (std::span rest = rows; !rest.empty(); rest = rest.subspan(width_))
      std::transform(means.begin(), means.end(), rest.begin(), means.begin(), std::plus());
    if (sums.empty()) return;
    weigh(rows);
    for (std::span rest = rows; !rest.empty(); rest = rest.subspan(width_)) {
      for (size_t place = 0; place < width_; ++place) {
        sums[place] += rest[place];
        squares[place] += double{rest[place]} * rest[place];
      }
    }
  });
  if (rows_ == 0) fail(ErrorKind::kUnsupported, "there are no ordinary rows to fit");
  const auto rows = static_cast<double>(rows_);
  for (size_t place = 0; BasisPlane& plane : planes_) {
    for (float& mean : plane.means) mean += static_cast<float>(means[place++] / rows);
  }
  for (size_t place = 0; place < sums.size(); ++place) {
    const double mean = sums[place] / rows;
    residual_.push_back(static_cast<float>(std::max(squares[place] / rows - mean * mean, 0.0)));
  }
}

std::span<const float> Components::through_stages(std::span<const float> rows, size_t count) {
  for (size_t s = 1; s < stages_.size(); ++s) {
    const size_t width = stages_[s].back().first + stages_[s].back().width;
    std::vector<float>& joined = scratch_[s % 2];
    joined.resize(count * width);
    size_t first = 0;
    for (const Node& node : stages_[s - 1]) {
      if (node.joined == 0) continue;
      algebra_.multiply({.rows = count, .depth = node.width, .columns = node.joined},
                        {.first = &rows[node.first], .stride = rows.size() / count},
                        {.first = node.vectors.data(), .stride = node.width, .transposed = true},
                        {.first = &joined[first], .stride = width}, false);
      first += node.joined;
    }
    rows = joined;
  }
  return rows;
}

void Components::diagonalise(Node& node, size_t count) const {
  for (size_t a = 0; a < node.width; ++a) {
    for (size_t b = a; b < node.width; ++b)
      node.vectors[b * node.width + a] = node.vectors[a * node.width + b] /=
          static_cast<float>(rows_);
  }
  node.variances = keep_strongest(node.vectors, node.width, std::min(count, node.width), algebra_);
  for (float& variance : node.variances) variance = std::max(variance, 0.0F);
}

void Components::fit_stage(const RowPass& pass, size_t count) {
  for (auto next = stages_.back().begin(); next != stages_.back().end() && count != 0;) {
    std::vector<Node*> nodes;
    for (size_t products = 0; next != stages_.back().end() && products < kMostProducts; ++next) {
      next->vectors.resize(next->width * next->width);
      products += next->vectors.size();
      if (next->width != 0) nodes.push_back(&*next);
    }
    if (nodes.empty()) return;
    pass_weighted(pass, [&](std::span<float> weighted) {
      const size_t rows = weighted.size() / width_;
      const std::span<const float> values = through_stages(weighted, rows);
      for (Node* const node : nodes) {
        algebra_.add_products({.first = &values[node->first], .stride = values.size() / rows}, rows,
                              node->width, node->vectors.data());
      }
    });
    for (Node* const node : nodes) diagonalise(*node, count);
  }
}

void Components::truncate_groups(size_t kept_tiles) {
  Stage& groups = stages_.front();
  std::vector<size_t> order = tiles_of_stage(groups);
  order.resize(std::min(order.size(), kept_tiles));
  for (size_t g = 0; g < groups.size(); ++g) {
    Node& group = groups[g];
    group.variances.resize(kTile * static_cast<size_t>(std::ranges::count(order, g)));
    group.vectors.resize(group.variances.size() * group.width);
    group.vectors.shrink_to_fit();
    const std::span<float> residual = std::span(residual_).subspan(group.first, group.width);
    std::vector<double> left(residual.begin(), residual.end());
    for (size_t c = 0; c < group.variances.size(); ++c) {
      const float* const vector = &group.vectors[c * group.width];
      for (size_t i = 0; i < group.width; ++i)
        left[i] -= group.variances[c] * vector[i] * vector[i];
    }
    for (size_t i = 0; i < group.width; ++i)
      residual[i] = std::max(static_cast<float>(left[i]), kRoundedShare * residual[i]);
  }
}

// The stage takes at most half of the components of the one before.
bool Components::add_stage(const JoinPlan& plan) {
  Stage& before = stages_.back();
  Stage stage((before.size() - 1) / plan.ways + 1);
  const std::vector<size_t> order = tiles_of_stage(before);
  const size_t widest = std::min(kMaxGroupTiles * kTile, rows_ / kRowsForEachKept);
  size_t left =
      std::min(order.size() / 2,
               stage.size() * std::min(plan.most_tiles, rows_ / kRowsForEachJoined / kTile));
  for (const size_t n : order) {
    Node& node = stage[n / plan.ways];
    if (left == 0 || node.width + kTile > widest) continue;
    node.width += kTile;
    before[n].joined += kTile;
    --left;
  }
  for (size_t n = 1; n < stage.size(); ++n)
    stage[n].first = stage[n - 1].first + stage[n - 1].width;
  // Only a square basis has a matrix with no outputs.
  if (layout_ == BasisLayout::kWide)
    std::erase_if(stage, [](const Node& node) { return node.width == 0; });
  if (stage.empty()) return false;
  stages_.push_back(std::move(stage));
  return true;
}

std::vector<std::span<const float>> Components::chain_variances() const {
  std::vector<std::span<const float>> chains;
  for (const Stage& stage : stages_) {
    for (const Node& node : stage) chains.push_back(std::span(node.variances).subspan(node.joined));
  }
  for (size_t first = 0; first < residual_.size(); first += kTile)
    chains.push_back(std::span(residual_).subspan(first, kTile));
  return chains;
}

double Components::step_for(double bits) const {
  const std::vector<std::span<const float>> chains = chain_variances();
  double low = -40;
  double high = 40;
  while (high - low > 0.01) {
    const double middle = (low + high) / 2;
    const double error = std::exp2(2 * middle) / 12;
    double spent = 0;
    for (const std::span<const float> chain : chains) {
      for (const float variance : chain)
        spent += variance > error ? std::log2(variance / error) / 2 : 0;
    }
    (spent > bits * static_cast<double>(width_) ? low : high) = middle;
  }
  return std::exp2(low);
}

std::vector<double> Components::error_shares(double step) const {
  const auto error_of = [step](double variance) { return std::min(variance, step * step / 8); };
  std::vector<double> errors(width_);
  std::ranges::transform(residual_, errors.begin(), error_of);
  for (const Node& group : stages_.front()) {
    for (size_t c = 0; c < group.variances.size(); ++c) {
      const double error = error_of(group.variances[c]);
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
  basis.layout = layout_;
  for (size_t s = 0; s < stages_.size(); ++s) {
    for (const Node& node : stages_[s]) {
      const double usual_weight = (1 << kWeightBits) / std::sqrt(static_cast<double>(node.width));
      const double scale =
          layout_ == BasisLayout::kWide ? usual_weight / kWeightFractions.at(s) : 1;
      basis.matrices.push_back(matrix_of(
          node.vectors, node.width, static_cast<uint8_t>(std::clamp<double>(scale, 1, UINT8_MAX))));
      basis.matrices.back().joined = static_cast<uint32_t>(node.joined / kTile);
    }
  }
  std::vector<std::span<const float>> left = chain_variances();
  for (const size_t chain : tiles_by_strength(left)) {
    basis.chains.push_back(static_cast<uint32_t>(chain));
    for (const float variance : left[chain].first(kTile)) {
      const double level =
          std::clamp<double>(4 * std::log2(variance / (step * step)), kLeastSpread, INT8_MAX);
      basis.spreads.push_back(static_cast<int8_t>(std::lround(level)));
    }
    left[chain] = left[chain].subspan(kTile);
  }
}

}  // namespace kvtrie
