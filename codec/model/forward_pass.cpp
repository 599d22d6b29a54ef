#include "codec/model/forward_pass.h"

#include "codec/float_environment.h"

namespace kvtrie {
namespace {

// Returns base^(-1 / pairs), by bisection, since a libm's pow would give other last bits elsewhere.
float rope_step(const ModelShape& shape) {
  double low = 0;
  double high = 1;
  for (int round = 0; round < 48; ++round) {
    const double middle = (low + high) / 2;
    double power = shape.rope_base;
    for (size_t pair = 0; pair < shape.head / 2; ++pair) power *= middle;
    (power > 1 ? high : low) = middle;
  }
  return static_cast<float>(low);
}

}  // namespace

ForwardPass::ForwardPass(PortableModel& model)
    : model_(model), shape_(model.shape()), attention_(model) {
  const DefaultFloatEnvironment environment;
  rope_step_ = rope_step(shape_);
}

void ForwardPass::begin(std::span<const Token> tokens, uint32_t position) {
  constexpr double kPhasesInRadian = 0x1.45f306dc9c883p29;
  const DefaultFloatEnvironment environment;
  position_ = position;
  count_ = tokens.size();
  layer_.reset();
  state_.resize(count_ * shape_.width);
  normed_.resize(state_.size());
  angles_.clear();
  for (size_t t = 0; t < count_; ++t) {
    model_.embed(tokens[t], std::span(state_).subspan(t * shape_.width, shape_.width));
    // The angles are rounded as llama.cpp rounds them, which at 4K tokens is worth a last bit of K.
    auto radians = static_cast<float>(position + t);
    for (const float factor : shape_.rope_factors) {
      const double phase = double{radians / factor * shape_.rope_scale} * kPhasesInRadian;
      angles_.push_back(angle_of(static_cast<uint32_t>(static_cast<uint64_t>(phase))));
      radians *= rope_step_;
    }
  }
}

std::span<float> ForwardPass::product(Part part, Scratch<float>& store) {
  const std::span<float> rows = store.take(count_ * shape_of(shape_, part).outputs);
  model_.multiply(part, *layer_, normed_, rows.data());
  return rows;
}

void ForwardPass::normalise_and_rotate(Part norm, std::span<float> rows) {
  if (shape_.normalises_heads) model_.normalise(norm, *layer_, rows, rows.data());
  if (shape_.no_rope_interval != 0 && (*layer_ + 1) % shape_.no_rope_interval == 0) return;
  const size_t pairs = shape_.head / 2;
  const size_t step = shape_.pairs_halves ? 1 : 2;
  const size_t distance = shape_.pairs_halves ? pairs : 1;
  for (size_t first = 0, width = rows.size() / count_; first < rows.size(); first += shape_.head) {
    const Angle* const angles = &angles_[first / width * pairs];
    float* u = &rows[first];
    for (size_t pair = 0; pair < pairs; ++pair, u += step) {
      const float v = u[distance];
      u[distance] = v * angles[pair].cosine + *u * angles[pair].sine;
      *u = *u * angles[pair].cosine - v * angles[pair].sine;
    }
  }
}

void ForwardPass::add_to_state(Part part, std::span<const float> rows) {
  model_.multiply(part, *layer_, rows, normed_.data());
  model_.kernels().transform.add(state_.data(), normed_.data(), state_.size());
}

void ForwardPass::finish_layer() {
  const std::span<float> queries = product(Part::kQuery, first_);
  normalise_and_rotate(Part::kQueryNorm, queries);
  attention_.attend(*layer_, position_, queries);
  add_to_state(Part::kAttentionOutput, queries);
  model_.normalise(Part::kFeedNorm, *layer_, state_, normed_.data());
  const std::span<float> gates = product(Part::kGate, first_);
  model_.kernels().forward.gate(gates.data(), product(Part::kUp, second_).data(), gates.size());
  add_to_state(Part::kDown, gates);
}

ForwardPass::LayerRows ForwardPass::next_layer() {
  const DefaultFloatEnvironment environment;
  if (layer_) finish_layer();
  layer_ = layer_ ? *layer_ + 1 : 0;
  model_.normalise(Part::kAttentionNorm, *layer_, state_, normed_.data());
  const LayerRows rows{.keys = product(Part::kKey, first_),
                       .values = product(Part::kValue, second_)};
  normalise_and_rotate(Part::kKeyNorm, rows.keys);
  return rows;
}

void ForwardPass::run(std::span<const Token> tokens, uint32_t position) {
  const DefaultFloatEnvironment environment;
  begin(tokens, position);
  for (uint32_t layer = 0; layer < shape_.layers; ++layer) {
    const LayerRows rows = next_layer();
    attention_.put_keys(layer, position, rows.keys);
    attention_.put_values(layer, position, rows.values);
  }
  finish_layer();
  model_.normalise(Part::kOutputNorm, 0, state_, normed_.data());
}

std::span<float> ForwardPass::logits(size_t first, size_t count) {
  const DefaultFloatEnvironment environment;
  const std::span<float> rows = first_.take(count * panels_for(shape_.vocabulary) * kPanel);
  model_.multiply(Part::kOutput, 0,
                  std::span(normed_).subspan(first * shape_.width, count * shape_.width),
                  rows.data());
  return rows;
}

}  // namespace kvtrie
