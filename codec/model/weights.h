#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace kvtrie {

using Token = int32_t;

// These are the settings of a model of the Llama family (spec/model.md). `width`, `hidden` and
// `head` are multiples of 32, and `heads` is a multiple of `kv_heads`.
struct ModelShape {
  uint32_t layers = 0;
  uint32_t width = 0;
  uint32_t hidden = 0;
  uint32_t heads = 0;
  uint32_t kv_heads = 0;
  uint32_t head = 0;
  uint32_t vocabulary = 0;
  float epsilon = 0;
  bool normalises_heads = false;
  // If this is set, RoPE pairs channel j with head / 2 + j, and else 2j with 2j + 1.
  bool pairs_halves = false;
  // If this is n and not 0, layers n, 2n and so on, counted from 1, have no RoPE.
  uint32_t no_rope_interval = 0;
  float rope_base = 0;
  float rope_scale = 1;
  std::vector<float> rope_factors;  // one for each pair

  uint32_t kv_width() const { return kv_heads * head; }
};

// A part is one of a model's weight tensors. The first three belong to no layer, and count as layer
// 0's.
enum class Part : uint8_t {
  kEmbedding,
  kOutputNorm,
  kOutput,
  kAttentionNorm,
  kQuery,
  kKey,
  kValue,
  kQueryNorm,
  kKeyNorm,
  kAttentionOutput,
  kFeedNorm,
  kGate,
  kUp,
  kDown,
};
constexpr size_t kParts = static_cast<size_t>(Part::kDown) + 1;

// A part has a row of inputs for each output. A norm is one row.
struct PartShape {
  uint32_t inputs = 0;
  uint32_t outputs = 1;
};

PartShape shape_of(const ModelShape& model, Part part);

// Supplies a model's weights as floats. Any thread may read.
class ModelWeights {
 public:
  virtual ~ModelWeights() = default;

  virtual const ModelShape& shape() const = 0;
  // Fills `values` with whole rows of the part, from `first_row` on.
  virtual void read_rows(Part part, uint32_t layer, uint32_t first_row,
                         std::span<float> values) const = 0;
  // Returns a bias for each output, or nothing if the part has none.
  virtual std::vector<float> read_bias(Part part, uint32_t layer) const = 0;
};

}  // namespace kvtrie
