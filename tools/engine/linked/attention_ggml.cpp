#include <ggml.h>

#include <algorithm>
#include <cmath>

#include "tools/engine/linked/backward.h"

namespace kvtrie {
namespace {

// Returns exp(x) to within 2e-4, for x up to 0. Unlike a libm's, loops of it vectorise.
float quick_exp(float x) {
  const float power = std::max(x * 1.442695F, -100.0F);
  const float shifted = power + 0x1.8p23F;
  const float part = power - (shifted - 0x1.8p23F);
  const float value = 1 + part * (0.693283F + part * (0.242211F + part * 0.055009F));
  return power <= -60 ? 0
                      : std::bit_cast<float>(std::bit_cast<uint32_t>(value) +
                                             (std::bit_cast<uint32_t>(shifted) << 23));
}

// Joins `count` terms, in sixteen lanes so that it vectorises.
template <class Term, class Join>
float reduced(size_t count, float start, const Term& term, const Join& join) {
  std::array<float, 16> lanes{};
  lanes.fill(start);
  size_t at = 0;
  for (; at + lanes.size() <= count; at += lanes.size()) {
#pragma GCC unroll 4
    for (size_t i = 0; i < lanes.size(); ++i) lanes[i] = join(lanes[i], term(at + i));
  }
  for (; at < count; ++at) start = join(start, term(at));
  for (const float lane : lanes) start = join(start, lane);
  return start;
}

struct Scoring {
  float scale;
  float cap;         // 0 for none
  float mask_slope;  // ALiBi's
  float sink;        // a score that takes attention and gives nothing
};

// Takes a query's products with the keys in `weights`, and replaces them by its attention weights.
// It replaces the gradient of those weights by that of the products.
void softmax_backward(const Scoring& scoring, const float* __restrict mask, size_t cells,
                      float* __restrict weights, float* __restrict gradient, Floats& slopes) {
  slopes.assign(cells, scoring.scale);
  for (size_t i = 0; i < cells; ++i) weights[i] *= scoring.scale;
  for (size_t i = 0; i < cells && scoring.cap != 0; ++i) {
    const float capped = std::tanh(weights[i] / scoring.cap);
    weights[i] = scoring.cap * capped;
    slopes[i] *= 1 - capped * capped;
  }
  for (size_t i = 0; i < cells && mask != nullptr; ++i) weights[i] += scoring.mask_slope * mask[i];
  const auto weight = [&](size_t i) { return weights[i]; };
  const float top =
      reduced(cells, scoring.sink, weight, [](float a, float b) { return a > b ? a : b; });
  for (size_t i = 0; i < cells; ++i) weights[i] = quick_exp(weights[i] - top);
  const float share = 1 / (reduced(cells, 0, weight, std::plus()) + quick_exp(scoring.sink - top));
  const float mean =
      share * reduced(cells, 0, [&](size_t i) { return weights[i] * gradient[i]; }, std::plus());
  const float* const slope = slopes.data();
  for (size_t i = 0; i < cells; ++i) {
    weights[i] *= share;
    gradient[i] = weights[i] * (gradient[i] - mean) * slope[i];
  }
}

float alibi_slope(float bias, size_t head, size_t heads) {
  const auto whole = static_cast<float>(std::bit_floor(heads));
  const auto h = static_cast<float>(head);
  return std::exp2(-bias / whole * (h < whole ? h + 1 : h - whole + 0.5F));
}

}  // namespace

void attention_backward(Tape& tape, const ggml_tensor& node, const Floats& gradient,
                        const LinearAlgebra& algebra) {
  const auto size = [&](int source, int axis) {
    return static_cast<size_t>(node.src[source]->ne[axis]);
  };
  const size_t key_size = size(0, 0);
  const size_t value_size = size(2, 0);
  const size_t tokens = size(0, 1);
  const size_t heads = size(0, 2);
  const size_t cells = size(1, 1);
  if (size(0, 3) != 1 || size(1, 2) != size(2, 2)) return;
  const auto values = [&](int source) {
    return node.src[source] != nullptr ? tape.values(*node.src[source]) : Floats();
  };
  const std::array inputs{values(0), values(1), values(2)};
  const Floats mask = values(3);
  const Floats sinks = values(4);
  std::array gradients{Floats(inputs[0].size()), Floats(inputs[1].size()),
                       Floats(inputs[2].size())};
  Floats weights(tokens * cells);
  Floats scores(weights.size());  // their gradient
  Floats slopes;
  const auto setting = [&](int i) { return std::bit_cast<float>(node.op_params[i]); };
  for (size_t head = 0; head < heads; ++head) {
    const size_t kv_head = head / (heads / size(1, 2));
    const std::array starts{head * tokens * key_size, kv_head * cells * key_size,
                            kv_head * cells * value_size};
    const std::array strides{key_size, key_size, value_size};
    const auto input = [&](size_t i, bool transposed) {
      return MatrixPart<const float>{&inputs[i][starts[i]], strides[i], transposed};
    };
    const auto sums = [&](size_t i) {
      return MatrixPart<float>{&gradients[i][starts[i]], strides[i]};
    };
    const MatrixPart<const float> output{&gradient[head * value_size], heads * value_size};
    algebra.multiply({tokens, key_size, cells}, input(0, false), input(1, true),
                     {weights.data(), cells}, false);
    algebra.multiply({tokens, value_size, cells}, output, input(2, true), {scores.data(), cells},
                     false);
    const Scoring scoring{.scale = setting(0),
                          .cap = setting(2),
                          .mask_slope = alibi_slope(setting(1), head, heads),
                          .sink = sinks.empty() ? -1e30F : sinks[head]};
    for (size_t at = 0; at < weights.size(); at += cells)
      softmax_backward(scoring, mask.empty() ? nullptr : &mask[at], cells, &weights[at],
                       &scores[at], slopes);
    algebra.multiply({tokens, cells, key_size}, {scores.data(), cells}, input(1, false), sums(0),
                     true);
    algebra.multiply({cells, tokens, key_size}, {scores.data(), cells, true}, input(0, false),
                     sums(1), true);
    algebra.multiply({cells, tokens, value_size}, {weights.data(), cells, true}, output, sums(2),
                     true);
  }
  for (size_t i = 0; i < gradients.size(); ++i) tape.add_gradient(*node.src[i], gradients[i]);
}

}  // namespace kvtrie
