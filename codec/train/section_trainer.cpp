#include "codec/train/section_trainer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kvtrie {
namespace {

constexpr size_t kRowsAtOnce = 512;
constexpr size_t kWidestPanel = 1024;
// On SmolLM2, planes beyond the eighth save 0.02 bits a value together.
constexpr size_t kMostPlanesBack = 8;
constexpr size_t kLongestReach = 2304;
// This is just what two planes back take at Llama-3-8B's shape. It bounds the trainer's memory too.
constexpr size_t kMostWeights = 168'000'000;
constexpr size_t kMostProfileBytes = 190'000'000;

// The tiers' prices are in bits a value for each multiply-add a value. On SmolLM2 they buy about
// two, four and seven planes back.
constexpr std::array kPrices{1.6e-3, 3e-4, 2e-5};
constexpr std::array<uint8_t, kPrices.size()> kLevels{3, 5, 8};
// A tier is worth its room only if it is this much faster than the next.
constexpr double kLeastSpeedUp = 1.2;

// A predictor is fitted for bytes unless that costs more bits a value than this, on a few panels.
constexpr double kMostBitsForBytes = 0.04;
constexpr size_t kTriedPanels = 4;

WeightSize choose_weight_size(const Regression& regression, size_t panels) {
  double loss = 0;
  for (size_t i = 0; i < kTriedPanels; ++i) {
    const size_t panel = (2 * i + 1) * panels / (2 * kTriedPanels);
    loss += regression.bits(panel, kPrices[1], WeightSize::kBytes) -
            regression.bits(panel, kPrices[1], WeightSize::kWords);
  }
  return loss / kTriedPanels <= kMostBitsForBytes ? WeightSize::kBytes : WeightSize::kWords;
}

std::vector<Panel> plan_panels(std::span<const size_t> starts) {
  const size_t budget = kMostWeights / starts.back();  // inputs for each value
  const size_t widest = std::clamp(budget / 2 / kTile * kTile, kTile, kWidestPanel);
  size_t widest_plane = 0;
  std::vector<Panel> panels;
  for (size_t plane = 0; plane + 1 < starts.size(); ++plane) {
    widest_plane = std::max(widest_plane, starts[plane + 1] - starts[plane]);
    for (size_t first = starts[plane]; first < starts[plane + 1]; first += widest)
      panels.push_back({.first = first, .width = std::min(widest, starts[plane + 1] - first)});
  }
  const size_t reach = std::min({kLongestReach, kMostPlanesBack * widest_plane,
                                 (budget - std::min(widest, widest_plane) / 2) / kTile * kTile});
  for (Panel& panel : panels) panel.reach = std::min(reach, panel.first);
  return panels;
}

// The two places of a pair that RoPE rotates share their surprise.
void join_levels(PlanePredictor& plane) {
  for (size_t place = 0; place < plane.width(); place += 2) {
    if (plane.frame.turns[place % plane.frame.period() / 2] == 0) continue;
    const double mean =
        (std::exp2(plane.levels[place] / 2.0) + std::exp2(plane.levels[place + 1] / 2.0)) / 2;
    plane.levels[place] = plane.levels[place + 1] =
        static_cast<int8_t>(std::lround(2 * std::log2(mean)));
  }
}

// A dropped tier's coding levels go to the next.
std::vector<Tier> worth_keeping(std::vector<Tier> tiers) {
  size_t size_bytes = tiers.back().predictor.size();
  for (size_t i = tiers.size() - 1; i-- > 0;) {
    if (kLeastSpeedUp * static_cast<double>(tiers[i].weights) <
            static_cast<double>(tiers[i + 1].weights) &&
        size_bytes + tiers[i].predictor.size() <= kMostProfileBytes) {
      size_bytes += tiers[i].predictor.size();
    } else {
      tiers[i + 1].level = tiers[i].level;
      tiers.erase(tiers.begin() + static_cast<ptrdiff_t>(i));
    }
  }
  return tiers;
}

}  // namespace

SectionTrainer::SectionTrainer(std::vector<TrainedPlane> planes, ModelHints hints,
                               MakeRegression* make, size_t threads)
    : planes_(std::move(planes)), hints_(std::move(hints)), starts_{0} {
  for (const TrainedPlane plane : planes_) starts_.push_back(starts_.back() + plane.width);
  panels_ = plan_panels(starts_);
  if (make != nullptr) regression_.reset(make(panels_, threads));
}

bool SectionTrainer::can_train(std::span<const PlaneShape> planes) {
  size_t width = 0;
  for (const PlaneShape plane : planes) {
    if (!plane.predictable() || plane.width() > kMaxPredictedWidth) return false;
    width += plane.width();
  }
  return width != 0 && width * 4 * kTile <= kMostWeights;
}

size_t SectionTrainer::least_rows() const {
  return 8 * std::ranges::max(panels_, {}, &Panel::width).width;
}

size_t SectionTrainer::ample_rows() const {
  return 16 * (panels_.back().reach + panels_.back().width);
}

void SectionTrainer::add(const BlockShape& shape, ByteView content, uint32_t position,
                         bool rotated) {
  std::vector<bool> transformed;
  for (const PlaneShape plane : shape.planes)
    transformed.push_back(rotated && is_quantised(plane.type));
  if (transformed != transformed_ || positions_.size() + shape.rows > 2 * kRowsAtOnce) flush();
  transformed_ = transformed;

  // The deepest plane depends on the whole context. A text's first row is the attention sink, whose
  // huge values are like no other row's.
  const size_t last_bytes = shape.planes.back().row_bytes;
  const ByteView last = content.last(shape.rows * last_bytes);
  std::vector<uint32_t> fresh;
  for (uint32_t r = position == 0 ? 1 : 0; r < shape.rows; ++r) {
    if (seen_
            .insert(
                std::hash<std::string_view>()(text_of(last.subspan(r * last_bytes, last_bytes))))
            .second)
      fresh.push_back(r);
  }
  const size_t width = starts_.back();
  const size_t first = positions_.size();
  for (const uint32_t r : fresh) positions_.push_back(position + r);
  waiting_.reserve(2 * kRowsAtOnce * width);
  waiting_.resize(positions_.size() * width);
  for (size_t p = 0, at = 0; p < planes_.size() && !fresh.empty(); at += shape.plane_bytes(p++)) {
    values_.reset(shape.planes[p], shape.rows, default_kernels());
    values_.load_plane(&content[at]);
    for (size_t i = 0; i < fresh.size(); ++i)
      values_.widen_row(fresh[i], &waiting_[(first + i) * width + starts_[p]]);
  }
  if (positions_.size() >= kRowsAtOnce) flush();
}

PlaneSample SectionTrainer::sample(size_t plane) {
  return {.values = &waiting_[starts_[plane]],
          .stride = starts_.back(),
          .width = planes_[plane].width,
          .positions = positions_,
          .transformed = transformed_[plane]};
}

void SectionTrainer::choose_frames() {
  uint32_t heads = hints_.kv_heads;
  for (size_t p = 0; p < planes_.size(); ++p) {
    const uint32_t width = planes_[p].width;
    if (!planes_[p].is_key) {
      frames_.push_back(value_frame(width, heads == 0 ? 0 : width / heads));
      continue;
    }
    frames_.push_back(choose_key_frame(
        sample(p), hints_.ropes.empty() ? common_ropes(width, hints_.kv_heads) : hints_.ropes));
    if (hints_.kv_heads == 0) heads = width / static_cast<uint32_t>(frames_.back().period());
  }
}

void SectionTrainer::flush() {
  if (positions_.empty()) return;
  if (frames_.empty()) choose_frames();
  for (size_t p = 0; p < planes_.size(); ++p) make_natural(frames_[p], sample(p));
  if (regression_) regression_->add(waiting_);
  positions_.clear();
}

std::vector<Tier> SectionTrainer::fit(const std::function<void()>& on_plane) {
  flush();
  waiting_ = std::vector<float>();
  const WeightSize weight_size = choose_weight_size(*regression_, panels_.size());
  std::vector<Tier> tiers;
  tiers.reserve(kLevels.size());
  for (const uint8_t level : kLevels) tiers.push_back({.level = level});
  for (size_t p = 0, panel = 0; p < planes_.size(); ++p) {
    std::vector<PlanePredictor> planes(tiers.size(), {.frame = frames_[p]});
    for (; panel < panels_.size() && panels_[panel].first < starts_[p + 1]; ++panel)
      regression_->fit(panel, kPrices, weight_size, planes);
    for (size_t i = 0; i < tiers.size(); ++i) {
      join_levels(planes[i]);
      ByteWriter out(tiers[i].predictor);
      write_plane_predictor(planes[i], out);
      tiers[i].weights += planes[i].weights.size();
    }
    on_plane();
  }
  return worth_keeping(std::move(tiers));
}

}  // namespace kvtrie
