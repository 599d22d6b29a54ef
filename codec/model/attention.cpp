#include "codec/model/attention.h"

#include <algorithm>
#include <cmath>

namespace kvtrie {
namespace {

// About this many rows of queries share one reading of K and V.
constexpr size_t kUsualRows = 18;
constexpr size_t kLineFloats = 16;

}  // namespace

Attention::Attention(PortableModel& model)
    : model_(model),
      shape_(model.shape()),
      heads_(size_t{shape_.layers} * shape_.kv_heads,
             {.values = std::vector<AlignedVector<uint16_t>>(shape_.head / kPanel)}),
      spaces_(model.pool().threads()) {}

std::span<const uint16_t> Attention::patterns_of(std::span<float> rows) {
  const std::span<uint16_t> patterns = patterns_.take(rows.size());
  to_patterns(model_.kernels(), rows, patterns.data());
  return patterns;
}

void Attention::put_keys(uint32_t layer, uint32_t position, std::span<float> rows) {
  const std::span<const uint16_t> patterns = patterns_of(rows);
  const size_t count = rows.size() / shape_.kv_width();
  for (size_t h = 0; h < shape_.kv_heads; ++h) {
    AlignedVector<uint16_t>& keys = heads_[layer * shape_.kv_heads + h].keys;
    keys.resize(panels_for(position + count) * kPanel * shape_.head);
    for (size_t r = 0, at = position; r < count; ++r, ++at) {
      uint16_t* const to = &keys[at / kPanel * kPanel * shape_.head + at % kPanel];
      const uint16_t* const from = &patterns[r * shape_.kv_width() + h * shape_.head];
      for (size_t c = 0; c < shape_.head; ++c) to[c * kPanel] = from[c];
    }
  }
}

void Attention::put_values(uint32_t layer, uint32_t position, std::span<float> rows) {
  const uint16_t* from = patterns_of(rows).data();
  const size_t count = rows.size() / shape_.kv_width();
  for (Head& head : std::span(heads_).subspan(layer * shape_.kv_heads, shape_.kv_heads)) {
    for (AlignedVector<uint16_t>& panel : head.values) {
      panel.resize((position + count) * kPanel);
      for (size_t r = 0; r < count; ++r)
        std::copy_n(from + r * shape_.kv_width(), kPanel, &panel[(position + r) * kPanel]);
      from += kPanel;
    }
  }
}

// A later position's weight is 0 and its V is finite, so it changes no sum, and how tokens are
// grouped changes no result.
void Attention::attend_some(const Head& head, size_t position, size_t tokens, float* queries,
                            Scratch<float>& space) const {
  const ForwardKernels& kernels = model_.kernels().forward;
  const size_t size = shape_.head;
  const size_t group = shape_.heads / shape_.kv_heads;
  const size_t rows = tokens * group;
  const size_t panels = panels_for(position + tokens);
  const size_t stride = panels * kPanel + kLineFloats;  // odd in lines, so rows share no cache set
  float* const own = space.take(rows * (size + stride + 1)).data();
  float* const scores = own + rows * size;
  float* const sums = scores + rows * stride;
  const auto query = [&](size_t r) {
    return queries + (r / group * shape_.heads + r % group) * size;
  };
  const float scale = 1 / std::sqrt(static_cast<float>(size));
  for (size_t r = 0; r < rows; ++r)
    std::transform(query(r), query(r) + size, own + r * size, [=](float x) { return x * scale; });
  for (size_t p = 0; p < panels; ++p) {
    kernels.multiply({.rows = own,
                      .stride = size,
                      .count = rows,
                      .panel = &head.keys[p * kPanel * size],
                      .depth = size,
                      .sums = scores + p * kPanel,
                      .sum_stride = stride});
  }
  for (size_t r = 0; r < rows; ++r) {
    float* const row = scores + r * stride;
    const size_t seen = position + r / group + 1;
    sums[r] = kernels.exponentiate(row, seen).sum;
    std::fill(row + seen, row + panels * kPanel, 0);
  }
  for (size_t p = 0; p < head.values.size(); ++p) {
    kernels.multiply({.rows = scores,
                      .stride = stride,
                      .count = rows,
                      .panel = head.values[p].data(),
                      .depth = position + tokens,
                      .sums = own + p * kPanel,
                      .sum_stride = size});
  }
  for (size_t r = 0; r < rows; ++r) {
    std::transform(own + r * size, own + (r + 1) * size, query(r),
                   [sum = sums[r]](float x) { return x / sum; });
  }
}

void Attention::attend(uint32_t layer, uint32_t position, std::span<float> queries) {
  const size_t width = size_t{shape_.heads} * shape_.head;
  const size_t count = queries.size() / width;
  const size_t group = shape_.heads / shape_.kv_heads;
  const size_t each = (kUsualRows + group - 1) / group;
  const size_t parts = (count + each - 1) / each;
  model_.pool().run(shape_.kv_heads * parts, [&](size_t job, size_t thread) {
    const size_t h = job / parts;
    const size_t first = job % parts * each;
    attend_some(heads_[layer * shape_.kv_heads + h], position + first,
                std::min(each, count - first), &queries[first * width + h * group * shape_.head],
                spaces_[thread]);
  });
}

}  // namespace kvtrie
