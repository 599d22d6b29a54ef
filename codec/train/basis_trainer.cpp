#include "codec/train/basis_trainer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "codec/train/row_levels.h"

namespace kvtrie {
namespace {

// Step level 0 is where an ideal coder would spend this many bits a value, which is about the
// quality `medium`.
constexpr double kMiddlingBits = 0.25;
constexpr std::array kTableLevels{-10, 0, 10};
constexpr size_t kMostKeptValues = 48'000'000;
// A plane's limit is this many times its largest value in the training text.
constexpr float kLimitFactor = 4;
// Digits draw little attention until they are asked for, and then nothing else can stand in for
// them. Without gradients, their energy is taken to be at least this many octaves above the usual.
constexpr double kDigitOctaves = 2.5;
// The heads' shapes have at most this many numbers, so that the widest basis fits in a profile.
constexpr size_t kMostShapeNumbers = size_t{64} * kMaxWidePlaces;

uint32_t head_for(uint32_t width, uint32_t head, size_t places) {
  uint32_t size = std::lcm(std::max(head, 1U), uint32_t{kTile});
  if (size > kMaxHead || width % size != 0) size = kMaxHead / 2;
  size = static_cast<uint32_t>(std::min<size_t>(size, kMostShapeNumbers / places / kTile * kTile));
  while (width % size != 0) size -= kTile;
  return size;
}

// Returns the counts that a Laplace distribution of each table's spread would give, in ten thousand
// symbols.
std::vector<SizeCounts> expected_counts() {
  std::vector<SizeCounts> counts(kSymbolTables);
  for (size_t t = 0; t < kSymbolTables; ++t) {
    const double spread = std::exp2((static_cast<double>(t) - kTableOfOneStep) / 4);
    const auto beyond = [&](size_t size) {
      return std::exp(-1.41 * (static_cast<double>(size) + 0.5) / spread);
    };
    for (size_t size = 0; size < counts[t].size(); ++size)
      counts[t][size] =
          static_cast<uint64_t>(1e4 * ((size == 0 ? 1 : beyond(size - 1)) - beyond(size)));
  }
  return counts;
}

void set_tables(Basis& basis, std::span<const SizeCounts> counts) {
  basis.tables.clear();
  for (const SizeCounts& table : counts) basis.tables.push_back(SymbolTable::fitted(table));
}

}  // namespace

BasisTrainer::BasisTrainer(std::span<const TrainedPlane> planes, std::span<const Frame> frames,
                           std::span<const uint32_t> heads, const LinearAlgebra& algebra)
    : algebra_(algebra), roles_(planes.begin(), planes.end()) {
  // A layer's K and V are made from the same vector, so they go side by side.
  std::array<std::vector<uint32_t>, 2> by_role;
  for (uint32_t p = 0; p < planes.size(); ++p) by_role[planes[p].is_key ? 0 : 1].push_back(p);
  size_t places = 0;
  for (const TrainedPlane& plane : planes) places += plane.width;
  for (size_t layer = 0; planes_.size() < planes.size(); ++layer) {
    layer_tiles_.push_back(0);
    for (const std::vector<uint32_t>& indices : by_role) {
      if (layer >= indices.size()) continue;
      const uint32_t p = indices[layer];
      planes_.push_back({.index = p,
                         .frame = frames[p],
                         .head = head_for(planes[p].width, heads[p], places),
                         .means = std::vector<float>(planes[p].width)});
      layers_.push_back(static_cast<uint32_t>(layer));
      layer_tiles_.back() += planes[p].width / kTile;
    }
  }
  plan_ = plan_base(layer_tiles_, planes_);
  sensitivities_.emplace_back(planes_, planes, Ages{.first = kFirstOldAge, .end = UINT32_MAX});
  for (size_t i = 1; i < kRecentAges.size(); ++i)
    sensitivities_.emplace_back(planes_, planes,
                                Ages{.first = kRecentAges[i - 1], .end = kRecentAges[i]});
}

size_t BasisTrainer::add_probe(std::span<PlaneGradient* const> gradients,
                               const std::vector<bool>& transformed) {
  Probe& probe = probes_.emplace_back();
  probe.rows = static_cast<uint32_t>(gradients[0]->values.size() / gradients[0]->width);
  std::vector<uint32_t> positions(probe.rows);
  std::iota(positions.begin(), positions.end(), 0);
  size_t heads = 0;
  for (const BasisPlane& plane : planes_) heads += plane.width() / plane.head;
  probe.energies.resize(probe.rows * heads);
  for (size_t p = 0, first_head = 0; p < planes_.size(); ++p) {
    const BasisPlane& plane = planes_[p];
    PlaneGradient& gradient = *gradients[plane.index];
    // The frame is orthogonal, so a gradient goes through it as values do.
    make_natural(plane.frame, {.values = gradient.values.data(),
                               .stride = gradient.width,
                               .width = gradient.width,
                               .positions = positions,
                               .transformed = transformed[plane.index]});
    for (Sensitivity& sensitivity : sensitivities_) sensitivity.add(p, gradient.values, algebra_);
    for (size_t at = 0; at < gradient.values.size(); at += plane.head) {
      const float* const values = &gradient.values[at];
      probe.energies[at / plane.width() * heads + first_head + at % plane.width() / plane.head] =
          default_kernels().loops.dot(values, values, plane.head);
    }
    first_head += plane.width() / plane.head;
  }
  return probes_.size() - 1;
}

void BasisTrainer::study(const BlockPass& sinks, const BlockPass& pass) {
  RowMoments& moments = moments_.emplace(planes_, roles_);
  natural_pass(sinks, planes_)([&](std::span<float> row) { moments.add_sink(row); });
  natural_pass(pass, planes_)([&](std::span<float> rows) { moments.add(rows); });
  natural_pass(pass, planes_)([&](std::span<float> rows) { moments.scale_likeness(rows); });
}

std::vector<HeadSlice> BasisTrainer::heads() const {
  std::vector<HeadSlice> heads;
  for (size_t p = 0, place = 0; p < planes_.size(); place += planes_[p++].width()) {
    const BasisPlane& plane = planes_[p];
    for (uint32_t first = 0; first < plane.width(); first += plane.head) {
      heads.push_back({.plane = plane.index,
                       .layer = layers_[p],
                       .first = first,
                       .size = plane.head,
                       .is_key = roles_[plane.index].is_key,
                       .variance = moments_.value().variance(place + first, plane.head)});
    }
  }
  return heads;
}

std::vector<float> BasisTrainer::likeness(const TrainingBlock& block) {
  std::vector<float> result;
  natural_pass([&](const auto& visit) { visit(block); },
               planes_)([&](std::span<float> rows) { result = moments_.value().likeness(rows); });
  return result;
}

void BasisTrainer::set_sensitivity(const MeasuredSensitivity& measured) {
  likeness_octaves_ = measured.likeness_octaves;
  size_t place = 0;
  for (size_t h = 0; const HeadSlice& head : heads()) {
    const std::vector<float> weights = moments_.value().place_weights(place, head.size);
    for (size_t band = 0; band < sensitivities_.size(); ++band)
      sensitivities_[band].set(h, measured.energies[band][h], weights);
    place += head.size;
    ++h;
  }
}

RowPass BasisTrainer::natural_pass(const BlockPass& pass, const std::vector<BasisPlane>& planes) {
  return [this, pass, &planes](const std::function<void(std::span<float>)>& visit) {
    const size_t width = kTile * std::reduce(layer_tiles_.begin(), layer_tiles_.end());
    std::vector<float> rows;
    pass([&](const TrainingBlock& block) {
      rows.resize(block.shape.rows * width);
      natural_.begin_block(block.shape, planes, block.origin, block.base);
      for (size_t p = 0, place = 0; p < planes.size(); place += planes[p++].width())
        natural_.read(block.content, p,
                      {.count = block.shape.rows,
                       .values = &rows[place],
                       .stride = width,
                       .channels = planes[p].width()});
      visit(rows);
    });
  };
}

// Finds the limits and rough means, and keeps a sample that is spread over all the blocks.
void BasisTrainer::survey(const BlockPass& pass, std::vector<BasisPlane>& planes) {
  const size_t width = kTile * std::reduce(layer_tiles_.begin(), layer_tiles_.end());
  size_t seen = 0;
  size_t stride = 1;
  size_t kept_rows = 0;
  pass([&](const TrainingBlock& block) {
    const std::vector<float> largest = largest_values(block.shape, block.content);
    for (BasisPlane& plane : planes) {
      for (const float value :
           std::span(largest).subspan(plane.index * block.shape.rows, block.shape.rows)) {
        if (kLimitFactor * value < kLargestFitted)
          plane.limit = std::max(plane.limit, kLimitFactor * value);
      }
    }
    if (seen++ % stride != 0) return;
    kept_.push_back({.planes = {block.shape.planes.begin(), block.shape.planes.end()},
                     .rows = block.shape.rows,
                     .origin = block.origin,
                     .content = {block.content.begin(), block.content.end()}});
    kept_rows += block.shape.rows;
    if (kept_rows * width <= kMostKeptValues) return;
    stride *= 2;
    size_t index = 0;
    std::erase_if(kept_, [&](const KeptBlock&) { return index++ % 2 != 0; });
    kept_rows = 0;
    for (const KeptBlock& kept : kept_) kept_rows += kept.rows;
  });
  std::vector<float> sums(width);
  natural_pass(kept_pass(false), planes)([&](std::span<float> rows) {
    default_kernels().loops.sum_channels(rows.data(), rows.size() / width, width, sums.data());
  });
  size_t place = 0;
  for (BasisPlane& plane : planes) {
    for (float& mean : plane.means)
      mean = sums[place++] / static_cast<float>(std::max<size_t>(kept_rows, 1));
  }
}

BlockPass BasisTrainer::kept_pass(bool with_bases) const {
  return [this, with_bases](const std::function<void(const TrainingBlock&)>& visit) {
    for (const KeptBlock& kept : kept_) {
      visit({.shape = {.planes = kept.planes, .rows = kept.rows},
             .content = kept.content,
             .origin = kept.origin,
             .base = with_bases ? ByteView(kept.decoded) : ByteView()});
    }
  };
}

void BasisTrainer::fit_importance(const BlockPass& pass, LoadedBasis& basis,
                                  std::span<const double> shares) {
  ImportanceFit fit(basis);
  pass([&](const TrainingBlock& block) {
    if (block.probes.empty() && !moments_) return;
    const std::vector<float> likenesses = moments_ ? likeness(block) : std::vector<float>();
    const Analysis& rows = coder_.analyse(block.shape, block.content,
                                          {.basis = &basis, .origin = block.origin}, fit.tiles());
    for (size_t r = 0; r < likenesses.size(); ++r) {
      const double octaves = likeness_octaves_ * likenesses[r];
      fit.add(rows.row(r).data(), 1,
              std::exp2(block.has_digit(r) ? std::max(octaves, kDigitOctaves) : octaves));
    }
    for (const size_t number : block.probes) {
      const Probe& probe = probes_[number];
      for (size_t r = 0, position = block.origin.position;
           r < block.shape.rows && position + kFirstOldAge < probe.rows; ++r, ++position) {
        fit.add(rows.row(r).data(), probe.rows - 1 - position,
                sensitivities_.front().relative_energy(probe, position, shares));
      }
    }
  });
  basis.importance = fit.solve(algebra_);
}

// Which table a code gets depends on the tables, so they are counted twice.
void BasisTrainer::fit_tables(LoadedBasis& basis, bool refines) {
  constexpr size_t kBlocksInRound = 3;
  set_tables(basis, expected_counts());
  for (size_t round = 0; round < 2; ++round) {
    std::vector<SizeCounts> counts = expected_counts();
    for (size_t i = 0; i < kBlocksInRound; ++i) {
      const KeptBlock& kept = kept_[(round + 2 * i) % kept_.size()];
      coder_.encode({.planes = kept.planes, .rows = kept.rows}, kept.content,
                    {.basis = &basis,
                     .origin = kept.origin,
                     .base = refines ? ByteView(kept.decoded) : ByteView()},
                    {.level = kTableLevels[i]});
      coder_.count_symbols(basis, counts);
    }
    set_tables(basis, counts);
  }
}

Bytes BasisTrainer::fit_base(const BlockPass& pass, std::optional<double>& unit,
                             const std::function<void()>& on_step) {
  const Sensitivity& sensitivity = sensitivities_.front();
  LoadedBasis basis({.planes = planes_});
  survey(pass, basis.planes);
  sensitivity.shape(basis.planes, unit.value_or(1), algebra_);
  std::vector<double> shares;
  {
    const Components components(basis.planes, plan_, natural_pass(pass, basis.planes), algebra_);
    const double step = unit ? 1 : components.step_for(kMiddlingBits);
    components.fill(basis, step);
    shares = components.error_shares(step);
    if (!unit) sensitivity.shape(basis.planes, unit.emplace(1 / step), algebra_);
  }
  on_step();
  fit_importance(pass, basis, shares);
  fit_tables(basis, false);
  for (KeptBlock& kept : kept_) {
    const BlockShape shape{.planes = kept.planes, .rows = kept.rows};
    const LossyAids aids{.basis = &basis, .origin = kept.origin};
    kept.decoded.resize(kept.content.size());
    coder_.encode(shape, kept.content, aids, {});
    coder_.decode_last(shape, kept.decoded, aids);
  }
  on_step();
  return encode_basis(basis);
}

Bytes BasisTrainer::fit_refinement(const Sensitivity& sensitivity, double unit) {
  LoadedBasis basis({.planes = planes_, .first_age = sensitivity.ages().first});
  sensitivity.shape(basis.planes, unit, algebra_);
  const Components components(basis.planes, plan_refinement(plan_, planes_),
                              natural_pass(kept_pass(true), basis.planes), algebra_);
  // A row that needs no refining must stay as it is.
  for (BasisPlane& plane : basis.planes) std::ranges::fill(plane.means, 0);
  components.fill(basis, 1);
  basis.age_levels = levels_by_age(sensitivity, probes_, components.error_shares(1));
  fit_tables(basis, true);
  return encode_basis(basis);
}

std::vector<Bytes> BasisTrainer::fit(const BlockPass& pass, std::optional<double>& unit,
                                     const std::function<void()>& on_step) {
  std::vector<Bytes> bases{fit_base(pass, unit, on_step)};
  for (const Sensitivity& sensitivity : std::span(sensitivities_).subspan(1)) {
    bases.push_back(fit_refinement(sensitivity, *unit));
    on_step();
  }
  kept_.clear();
  return bases;
}

}  // namespace kvtrie
