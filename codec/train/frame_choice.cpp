#include "codec/train/frame_choice.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "codec/profile/strip_frame.h"

namespace kvtrie {
namespace {

// llama.cpp transforms quantised heads whose size is a multiple of this: V in pieces of this size,
// and K in the largest that are a power of two.
constexpr uint32_t kLeastTransform = 64;
// These are enough to tell RoPEs apart, and few enough to try a hundred of them.
constexpr size_t kMostRowsCompared = 128;
constexpr uint32_t kMostChannelsCompared = 256;

Frame frame_without_rope(uint32_t period, uint32_t hadamard) {
  Frame frame{.order = std::vector<uint16_t>(period),
              .turns = std::vector<uint32_t>(period / 2),
              .hadamard = hadamard};
  std::iota(frame.order.begin(), frame.order.end(), 0);
  return frame;
}

uint32_t period_of(uint32_t head) { return std::lcm(head, uint32_t{kTile}); }

bool fits(const RotaryEmbedding& rope, uint32_t width) {
  return rope.head != 0 && rope.head % 2 == 0 && rope.first % 2 == 0 && rope.head <= kMaxPeriod &&
         rope.first + 2 * rope.radians.size() <= rope.head && period_of(rope.head) <= kMaxPeriod &&
         width % period_of(rope.head) == 0;
}

Frame frame_of(const RotaryEmbedding& rope, bool halves) {
  Frame frame =
      frame_without_rope(period_of(rope.head),
                         rope.head % kLeastTransform == 0 ? 1U << std::countr_zero(rope.head) : 1);
  const size_t pairs = rope.radians.size();
  for (size_t first = rope.first; first < frame.period(); first += rope.head) {
    for (size_t pair = 0; pair < pairs; ++pair) {
      const double circles = std::remainder(rope.radians[pair] / (2 * std::numbers::pi), 1);
      frame.turns[first / 2 + pair] =
          std::isfinite(circles) ? static_cast<uint32_t>(std::llround(circles * 0x1p32)) : 0;
      if (!halves) continue;
      frame.order[first + 2 * pair] = static_cast<uint16_t>(first + pair);
      frame.order[first + 2 * pair + 1] = static_cast<uint16_t>(first + pairs + pair);
    }
  }
  return frame;
}

// Every frame keeps the rows' lengths, so the larger their mean, the less their spread.
double squared_mean(const Frame& frame, const PlaneSample& sample, uint32_t channels) {
  const auto width =
      static_cast<uint32_t>((channels + frame.period() - 1) / frame.period() * frame.period());
  const size_t step = (sample.positions.size() + kMostRowsCompared - 1) / kMostRowsCompared;
  std::vector<float> row(width);
  std::vector<double> sums(channels);
  // The stride is uneven, so that no pair seems to stand still.
  for (size_t r = 0; r < sample.positions.size(); r += 1 + (r * r + r / 2) % (2 * step - 1)) {
    std::copy_n(sample.values + r * sample.stride, width, row.begin());
    make_natural(frame, {.values = row.data(),
                         .stride = width,
                         .width = width,
                         .positions = sample.positions.subspan(r, 1),
                         .transformed = sample.transformed});
    for (size_t c = 0; c < channels; ++c) sums[c] += row[c];
  }
  return std::inner_product(sums.begin(), sums.end(), sums.begin(), 0.0);
}

}  // namespace

std::vector<double> rope_radians(double base, uint32_t channels) {
  std::vector<double> radians(channels / 2);
  for (size_t pair = 0; pair < radians.size(); ++pair)
    radians[pair] = std::pow(base, -2.0 * static_cast<double>(pair) / channels);
  return radians;
}

std::vector<RotaryEmbedding> common_ropes(uint32_t width, uint32_t heads) {
  std::vector<RotaryEmbedding> ropes;
  for (const uint32_t head :
       heads != 0 ? std::vector{width / heads} : std::vector{64U, 80U, 96U, 128U, 256U}) {
    for (const uint32_t share : {1, 2, 4}) {
      for (const double base : {1e4, 5e4, 1e5, 1.3e5, 5e5, 1e6, 5e6, 1e7})
        ropes.push_back({.head = head, .first = 0, .radians = rope_radians(base, head / share)});
    }
  }
  return ropes;
}

Frame value_frame(uint32_t width, uint32_t head) {
  return head % kLeastTransform == 0 && width % kLeastTransform == 0
             ? frame_without_rope(kLeastTransform, kLeastTransform)
             : frame_without_rope(kTile, 1);
}

Frame choose_key_frame(const PlaneSample& sample, std::span<const RotaryEmbedding> ropes) {
  std::vector<Frame> frames;
  uint32_t channels = 1;
  for (const RotaryEmbedding& rope : ropes) {
    if (!fits(rope, sample.width)) continue;
    channels = std::lcm(channels, period_of(rope.head));
    for (Frame frame :
         {frame_of({.head = rope.head}, false), frame_of(rope, false), frame_of(rope, true)}) {
      if (std::ranges::find(frames, frame) == frames.end()) frames.push_back(std::move(frame));
    }
  }
  if (frames.empty()) return frame_without_rope(kTile, 1);
  channels = std::min(sample.width, std::max(kMostChannelsCompared / channels, 1U) * channels);
  std::vector<double> scores;
  scores.reserve(frames.size());
  for (const Frame& frame : frames) scores.push_back(squared_mean(frame, sample, channels));
  return frames[static_cast<size_t>(std::ranges::max_element(scores) - scores.begin())];
}

void make_natural(const Frame& frame, const PlaneSample& sample) {
  const size_t period = frame.period();
  const bool has_rope = std::ranges::any_of(frame.turns, [](uint32_t turn) { return turn != 0; });
  std::vector<Angle> angles(frame.turns.size());
  std::vector<float> stored(period);
  for (size_t r = 0; r < sample.positions.size(); ++r) {
    float* const row = sample.values + r * sample.stride;
    if (sample.transformed) default_kernels().strip.hadamard(row, sample.width, frame.hadamard);
    if (!has_rope) continue;
    for (size_t pair = 0; pair < angles.size(); ++pair)
      angles[pair] = angle_of(sample.positions[r] * frame.turns[pair]);
    for (float* head = row; head != row + sample.width; head += period) {
      std::copy_n(head, period, stored.begin());
      for (size_t pair = 0; pair < angles.size(); ++pair) {
        const float a = stored[frame.order[2 * pair]];
        const float b = stored[frame.order[2 * pair + 1]];
        head[2 * pair] = a * angles[pair].cosine + b * angles[pair].sine;
        head[2 * pair + 1] = b * angles[pair].cosine - a * angles[pair].sine;
      }
    }
  }
}

}  // namespace kvtrie
