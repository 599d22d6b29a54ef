#include <ggml.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "tools/engine/linked/backward.h"

namespace kvtrie {
namespace {

// Weights are widened this many at a time.
constexpr size_t kWeightsAtOnce = size_t{1} << 21;

enum class Curve : uint8_t { kUnknown, kSilu, kGelu, kRelu, kSigmoid, kTanh };

struct Point {
  float value;
  float slope;
};

Point point_on(Curve curve, float x) {
  // GELU is close enough to x * sigmoid(1.702 x).
  const float steepness = curve == Curve::kGelu ? 1.702F : curve == Curve::kTanh ? 2 : 1;
  const float s = 1 / (1 + std::exp(-steepness * x));
  const float slope = steepness * s * (1 - s);
  switch (curve) {
    case Curve::kSilu:
    case Curve::kGelu:
      return {x * s, s + x * slope};
    case Curve::kRelu:
      return {std::max(x, 0.0F), x > 0 ? 1.0F : 0};
    case Curve::kSigmoid:
      return {s, slope};
    case Curve::kTanh:
      return {2 * s - 1, 2 * slope};
    case Curve::kUnknown:
      break;
  }
  return {0, 0};
}

// Returns the node's activation function. It goes by the name, since ggml's names outlast its
// numbers.
Curve curve_of(const ggml_tensor& node) {
  const std::string_view name = ggml_op_desc(&node);
  if (name == "SILU" || name == "SWIGLU") return Curve::kSilu;
  if (name.starts_with("GELU") || name.starts_with("GEGLU")) return Curve::kGelu;
  if (name == "RELU" || name == "REGLU") return Curve::kRelu;
  return name == "SIGMOID" ? Curve::kSigmoid : name == "TANH" ? Curve::kTanh : Curve::kUnknown;
}

size_t extent(const ggml_tensor& tensor, int axis) { return static_cast<size_t>(tensor.ne[axis]); }

// Calls visit(index in the node, index in a source that is repeated to its shape).
template <class Visit>
void for_each_repeated(const ggml_tensor& node, const ggml_tensor& source, const Visit& visit) {
  for (size_t row = 0, index = 0; row < static_cast<size_t>(ggml_nrows(&node)); ++row) {
    size_t start = 0;
    for (size_t axis = 1, rest = row, stride = extent(source, 0); axis < 4; ++axis) {
      start += rest % node.ne[axis] % source.ne[axis] * stride;
      rest /= node.ne[axis];
      stride *= source.ne[axis];
    }
    for (const size_t end = index + extent(node, 0); index < end;) {
      for (size_t i = 0; i < extent(source, 0); ++i) visit(index++, start + i);
    }
  }
}

class Backward {
 public:
  Backward(Tape& tape, const LinearAlgebra& algebra) : tape_(tape), algebra_(algebra) {}

  std::vector<PlaneGradient> run(size_t context) {
    std::vector<PlaneGradient> planes;
    for (auto at = tape_.nodes().rbegin(); at != tape_.nodes().rend(); ++at) {
      const ggml_tensor& node = **at;
      const bool is_view = node.op == GGML_OP_NONE || node.op == GGML_OP_VIEW ||
                           node.op == GGML_OP_RESHAPE || node.op == GGML_OP_PERMUTE ||
                           node.op == GGML_OP_TRANSPOSE;
      if (is_view || !tape_.has_gradient(node)) continue;
      gradient_ = tape_.take_gradient(node);
      if (node.op != GGML_OP_SET_ROWS) {
        step(node);
      } else if (std::optional<PlaneGradient> plane = write_to_cache(node, context)) {
        planes.push_back(std::move(*plane));
      }
    }
    return planes;
  }

 private:
  void step(const ggml_tensor& node) {
    switch (node.op) {
      case GGML_OP_FLASH_ATTN_EXT:
        heads_ = {extent(*node.src[1], 0), extent(*node.src[2], 0)};
        return attention_backward(tape_, node, gradient_, algebra_);
      case GGML_OP_MUL_MAT:
        return matrix_product(node);
      case GGML_OP_GET_ROWS:
        return pick_rows(node);
      case GGML_OP_GLU:
        return gate(node);
      case GGML_OP_ADD:
      case GGML_OP_MUL:
        combine(node);
        break;
      case GGML_OP_NORM:
      case GGML_OP_RMS_NORM:
        normalise(node);
        break;
      case GGML_OP_ROPE:
        rope_backward(node);
        break;
      case GGML_OP_SCALE:
        for (float& value : gradient_) value *= std::bit_cast<float>(node.op_params[0]);
        break;
      case GGML_OP_SQR:
      case GGML_OP_UNARY:
        bend(node);
        break;
      case GGML_OP_CLAMP:
      case GGML_OP_CONT:
      case GGML_OP_CPY:
      case GGML_OP_DUP:
        break;
      default:
        return;
    }
    tape_.add_gradient(*node.src[0], gradient_);
  }

  // Each of these four leaves the gradient of its node's first source.
  void combine(const ggml_tensor& node) {
    const ggml_tensor& second = *node.src[1];
    if (is_computed(second)) {
      const Floats first =
          node.op == GGML_OP_MUL ? tape_.values(*node.src[0]) : Floats(gradient_.size(), 1);
      Floats sums(static_cast<size_t>(ggml_nelements(&second)));
      for_each_repeated(node, second,
                        [&](size_t i, size_t j) { sums[j] += gradient_[i] * first[i]; });
      tape_.add_gradient(second, sums);
    }
    if (node.op != GGML_OP_MUL) return;
    const Floats factors = tape_.values(second);
    for_each_repeated(node, second, [&](size_t i, size_t j) { gradient_[i] *= factors[j]; });
  }

  void normalise(const ggml_tensor& node) {
    Floats inputs = tape_.values(*node.src[0]);
    const size_t width = extent(node, 0);
    const auto mean_of = [&](const float* a, const float* b) {
      return std::inner_product(a, a + width, b, 0.0F) / static_cast<float>(width);
    };
    const Floats ones(width, 1);
    for (size_t at = 0; at < inputs.size(); at += width) {
      float* const x = &inputs[at];
      float* const g = &gradient_[at];
      for (float* const row : {x, g}) {
        const float mean = node.op == GGML_OP_NORM ? mean_of(row, ones.data()) : 0;
        for (size_t i = 0; i < width; ++i) row[i] -= mean;
      }
      const float square = mean_of(x, x) + std::bit_cast<float>(node.op_params[0]);
      const float along = mean_of(x, g) / square;
      for (size_t i = 0; i < width; ++i) g[i] = (g[i] - along * x[i]) / std::sqrt(square);
    }
  }

  // Each pair's rotation is read from what went in and came out, so every scaling of RoPE is
  // covered.
  void rope_backward(const ggml_tensor& node) {
    const Floats in = tape_.values(*node.src[0]);
    const Floats out = tape_.values(node);
    const size_t pairs = static_cast<size_t>(node.op_params[1]) / 2;
    const bool adjacent = node.op_params[2] == 0;
    for (size_t head = 0; head < in.size(); head += extent(node, 0)) {
      for (size_t pair = 0; pair < pairs; ++pair) {
        const size_t a = head + (adjacent ? 2 * pair : pair);
        const size_t b = a + (adjacent ? 1 : pairs);
        const float square = in[a] * in[a] + in[b] * in[b] + 1e-30F;
        const float cosine = (out[a] * in[a] + out[b] * in[b]) / square;
        const float sine = (out[b] * in[a] - out[a] * in[b]) / square;
        const float first = gradient_[a] * cosine + gradient_[b] * sine;
        gradient_[b] = gradient_[b] * cosine - gradient_[a] * sine;
        gradient_[a] = first;
      }
    }
  }

  void bend(const ggml_tensor& node) {
    const Floats inputs = tape_.values(*node.src[0]);
    const Curve curve = curve_of(node);
    for (size_t i = 0; i < inputs.size(); ++i)
      gradient_[i] *= node.op == GGML_OP_SQR ? 2 * inputs[i] : point_on(curve, inputs[i]).slope;
  }

  // Differentiates a gated activation. If the node has one source, each row holds both the gates
  // and the values.
  void gate(const ggml_tensor& node) {
    const size_t width = extent(node, 0);
    const bool split = node.src[1] != nullptr;
    Floats first = tape_.values(*node.src[0]);
    Floats second = split ? tape_.values(*node.src[1]) : Floats();
    const Curve curve = curve_of(node);
    for (size_t at = 0; at < gradient_.size(); at += width) {
      float* gates = &first[split ? at : 2 * at];
      float* values = split ? &second[at] : gates + width;
      if (!split && node.op_params[1] != 0) std::swap(gates, values);
      for (size_t i = 0; i < width; ++i) {
        const Point point = point_on(curve, gates[i]);
        gates[i] = gradient_[at + i] * values[i] * point.slope;
        values[i] = gradient_[at + i] * point.value;
      }
    }
    tape_.add_gradient(*node.src[0], first);
    if (split) tape_.add_gradient(*node.src[1], second);
  }

  void matrix_product(const ggml_tensor& node) {
    const ggml_tensor& matrix = *node.src[0];
    const size_t inputs = extent(matrix, 0);
    const size_t outputs = extent(matrix, 1);
    const size_t matrices = extent(matrix, 2) * extent(matrix, 3);
    const size_t rows = gradient_.size() / outputs / matrices;
    const bool in_parts = is_weight(matrix) && ggml_is_contiguous(&matrix);
    const size_t part = in_parts ? std::max<size_t>(kWeightsAtOnce / inputs, 1) : outputs;
    Floats weights = in_parts ? Floats() : tape_.values(matrix);
    Floats sums(matrices * rows * inputs);
    for (size_t m = 0; m < matrices; ++m) {
      for (size_t first = 0; first < outputs; first += part) {
        const size_t count = std::min(part, outputs - first);
        if (in_parts) weights = rows_of(matrix, m * outputs + first, count);
        algebra_.multiply({rows, count, inputs}, {&gradient_[m * rows * outputs + first], outputs},
                          {&weights[in_parts ? 0 : m * outputs * inputs], inputs},
                          {&sums[m * rows * inputs], inputs}, true);
      }
    }
    tape_.add_gradient(*node.src[1], sums);
  }

  void pick_rows(const ggml_tensor& node) {
    const ggml_tensor& table = *node.src[0];
    if (!is_computed(table) || !ggml_is_matrix(&table)) return;
    const size_t width = extent(table, 0);
    Floats sums(width * extent(table, 1));
    const float* from = gradient_.data();
    for (const float row : tape_.values(*node.src[1])) {
      for (size_t i = 0; i < width; ++i) sums[static_cast<size_t>(row) * width + i] += *from++;
    }
    tape_.add_gradient(table, sums);
  }

  // The new cells pass their gradient on, and the others are the result.
  std::optional<PlaneGradient> write_to_cache(const ggml_tensor& node, size_t context) {
    const size_t width = extent(node, 0);
    const Floats cells = tape_.values(*node.src[1]);
    if (!ggml_is_matrix(&node) || cells.empty() || static_cast<size_t>(cells.front()) != context)
      return std::nullopt;
    Floats written;
    for (const float cell : cells) {
      const float* const row = &gradient_[static_cast<size_t>(cell) * width];
      written.insert(written.end(), row, row + width);
    }
    tape_.add_gradient(*node.src[0], written);
    gradient_.resize(context * width);
    const bool is_value =
        std::string_view(node.view_src->name).find("v_l") != std::string_view::npos;
    return PlaneGradient{.last_row = stored_rows(node, static_cast<size_t>(cells.back()), 1),
                         .width = static_cast<uint32_t>(width),
                         .head = static_cast<uint32_t>(heads_[is_value ? 1 : 0]),
                         .values = std::move(gradient_)};
  }

  Tape& tape_;
  const LinearAlgebra& algebra_;
  Floats gradient_;
  std::array<size_t, 2>
      heads_{};  // the sizes of K's and V's, in the attention that was last passed
};

}  // namespace

std::vector<PlaneGradient> backward(Tape& tape, const Floats& logit_gradient, size_t context,
                                    const LinearAlgebra& algebra) {
  const auto is_logits = [&](const ggml_tensor* node) {
    return std::string_view(node->name) == "result_output" &&
           static_cast<size_t>(ggml_nelements(node)) == logit_gradient.size();
  };
  const auto logits = std::ranges::find_if(tape.nodes(), is_logits);
  if (logits == tape.nodes().end()) return {};
  tape.add_gradient(**logits, logit_gradient);
  return Backward(tape, algebra).run(context);
}

}  // namespace kvtrie
