#include "codec/model/portable_model.h"

#include <algorithm>
#include <cmath>

namespace kvtrie {
namespace {

// This many rows stay in the second cache while all of a matrix's panels pass.
constexpr size_t kRowsAtOnce = 60;

}  // namespace

PartShape shape_of(const ModelShape& model, Part part) {
  switch (part) {
    case Part::kEmbedding:
    case Part::kOutput:
      return {.inputs = model.width, .outputs = model.vocabulary};
    case Part::kQuery:
      return {.inputs = model.width, .outputs = model.heads * model.head};
    case Part::kKey:
    case Part::kValue:
      return {.inputs = model.width, .outputs = model.kv_width()};
    case Part::kQueryNorm:
    case Part::kKeyNorm:
      return {.inputs = model.head};
    case Part::kAttentionOutput:
      return {.inputs = model.heads * model.head, .outputs = model.width};
    case Part::kGate:
    case Part::kUp:
      return {.inputs = model.width, .outputs = model.hidden};
    case Part::kDown:
      return {.inputs = model.hidden, .outputs = model.width};
    default:
      return {.inputs = model.width};
  }
}

// The sign of a computed NaN differs between CPUs, so none may reach a pattern.
void to_patterns(const Kernels& kernels, std::span<float> values, uint16_t* patterns) {
  for (float& value : values) value = tamed(value);
  kernels.transform.narrow(Half::kF16, values.data(), values.size(),
                           reinterpret_cast<uint8_t*>(patterns));
}

PortableModel::PortableModel(std::unique_ptr<const ModelWeights> weights, ThreadPool& pool,
                             const Kernels& kernels, size_t kept_bytes)
    : weights_(std::move(weights)),
      kernels_(kernels),
      room_bytes_(kept_bytes),
      parts_(kParts * shape().layers),
      pool_(pool) {}

void PortableModel::embed(Token token, std::span<float> row) const {
  weights_->read_rows(Part::kEmbedding, 0, static_cast<uint32_t>(token), row);
}

void PortableModel::normalise(Part norm, uint32_t layer, std::span<const float> rows,
                              float* results) {
  const size_t width = shape_of(shape(), norm).inputs;
  std::vector<float>& gains = parts_[layer * kParts + static_cast<size_t>(norm)].floats;
  if (gains.empty()) {
    std::vector<float> fresh(width);
    weights_->read_rows(norm, layer, 0, fresh);
    gains = std::move(fresh);
  }
  for (size_t first = 0; first < rows.size(); first += width) {
    const float* const row = &rows[first];
    const float mean = kernels_.loops.dot(row, row, width) / static_cast<float>(width);
    const float scale = 1 / std::sqrt(mean + shape().epsilon);
    for (size_t i = 0; i < width; ++i) results[first + i] = row[i] * scale * gains[i];
  }
}

const PortableModel::Loaded& PortableModel::matrix(Part part, uint32_t layer) {
  Loaded& kept = parts_[layer * kParts + static_cast<size_t>(part)];
  if (!kept.panels.empty()) return kept;
  const PartShape size = shape_of(shape(), part);
  const size_t panel_values = size.inputs * kPanel;
  const size_t values = panels_for(size.outputs) * panel_values;
  const bool fits = 2 * values <= room_bytes_;
  Loaded& loaded = fits ? kept : passing_;
  const std::span<uint16_t> panels = loaded.store.take(values);
  std::vector<std::pair<std::vector<float>, std::vector<uint16_t>>> spaces(pool_.threads());
  pool_.run(panels_for(size.outputs), [&](size_t p, size_t thread) {
    auto& [floats, patterns] = spaces[thread];
    floats.resize(std::min(kPanel, size.outputs - p * kPanel) * size.inputs);
    patterns.assign(panel_values, 0);
    weights_->read_rows(part, layer, static_cast<uint32_t>(p * kPanel), floats);
    to_patterns(kernels_, floats, patterns.data());
    uint16_t* to = &panels[p * panel_values];
    for (size_t input = 0; input < size.inputs; ++input) {
      for (size_t i = 0; i < kPanel; ++i) *to++ = patterns[i * size.inputs + input];
    }
  });
  loaded.floats = weights_->read_bias(part, layer);
  loaded.panels = panels;
  if (fits) room_bytes_ -= 2 * values;
  return loaded;
}

void PortableModel::multiply(Part part, uint32_t layer, std::span<const float> rows,
                             float* results) {
  const Loaded& loaded = matrix(part, layer);
  const PartShape size = shape_of(shape(), part);
  const size_t count = rows.size() / size.inputs;
  const size_t panels = panels_for(size.outputs);
  const size_t stride = panels * kPanel;
  // For a few rows memory is the limit, and each thread should read long stretches of it.
  const size_t run = std::max<size_t>(panels / (4 * pool_.threads()), 1);
  const size_t runs = (panels + run - 1) / run;
  pool_.run((count + kRowsAtOnce - 1) / kRowsAtOnce * runs, [&](size_t job, size_t) {
    const size_t row = job / runs * kRowsAtOnce;
    for (size_t p = job % runs * run; p < std::min((job % runs + 1) * run, panels); ++p) {
      kernels_.forward.multiply({.rows = &rows[row * size.inputs],
                                 .stride = size.inputs,
                                 .count = std::min(kRowsAtOnce, count - row),
                                 .panel = &loaded.panels[p * kPanel * size.inputs],
                                 .depth = size.inputs,
                                 .sums = results + row * stride + p * kPanel,
                                 .sum_stride = stride});
    }
  });
  for (size_t r = 0; r < count && !loaded.floats.empty(); ++r)
    kernels_.transform.add(results + r * stride, loaded.floats.data(), size.outputs);
}

}  // namespace kvtrie
