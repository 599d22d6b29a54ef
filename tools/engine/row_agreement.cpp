#include "tools/engine/row_agreement.h"

#include <algorithm>
#include <cmath>
#include <complex>

#include "tools/formats/gguf/weight_types.h"

namespace kvtrie {
namespace {

struct Limits {
  RowErrors errors;
  double angle;
};

// These are by Coarseness. docs/engines.md has them beside what was measured.
constexpr std::array<Limits, 3> kLimits{{{.errors = {.mean = 0.04, .worst = 0.15}, .angle = 0.02},
                                         {.errors = {.mean = 0.08, .worst = 0.25}, .angle = 0.02},
                                         {.errors = {.mean = 0.3, .worst = 0.7}, .angle = 0.06}}};
// The lossy codec leaves large errors in the pairs that the model does not read.
constexpr double kMostLossyAngle = 0.15;

// Pair i is the channels i * stride and i * stride + distance of each head.
double angle_of_pairing(std::span<const float> keys, std::span<const float> truth, size_t channels,
                        size_t pairs, size_t stride, size_t distance) {
  double sum = 0;
  for (size_t pair = 0; pair < pairs; ++pair) {
    std::complex<double> product;
    for (size_t x = pair * stride; x + distance < truth.size(); x += channels) {
      product += std::complex<double>(keys[x], keys[x + distance]) *
                 std::complex<double>(truth[x], -truth[x + distance]);
    }
    if (product != 0.0) sum += std::pow(std::arg(product), 2);
  }
  return std::sqrt(sum / static_cast<double>(std::max<size_t>(pairs, 1)));
}

}  // namespace

Coarseness coarseness_of_weights(const GgufModel& model) {
  Coarseness coarseness = Coarseness::kFloat;
  for (const auto& [name, tensor] : model.tensors) {
    const std::optional<ElementType> type = element_type_of_ggml(static_cast<int32_t>(tensor.type));
    coarseness = std::max(coarseness, type ? coarseness_of_rows(*type) : Coarseness::kCoarse);
  }
  return coarseness;
}

Coarseness coarseness_of_rows(ElementType type) {
  if (is_coarse(type)) return Coarseness::kCoarse;
  return is_quantised(type) ? Coarseness::kEightBits : Coarseness::kFloat;
}

bool RowErrors::are_within(Coarseness coarseness) const {
  const RowErrors& most = kLimits[static_cast<size_t>(coarseness)].errors;
  return mean <= most.mean && worst <= most.worst;
}

double relative_error(std::span<const float> values, std::span<const float> truth) {
  double error = 0;
  double energy = 0;
  for (size_t i = 0; i < truth.size(); ++i) {
    error += std::pow(double{values[i]} - truth[i], 2);
    energy += std::pow(double{truth[i]}, 2);
  }
  return error == 0 ? 0 : std::sqrt(error / energy);
}

RowErrors compare_rows(const FloatPlanes& rows, const FloatPlanes& truth) {
  RowErrors errors;
  for (size_t p = 0; p < truth.size(); ++p) {
    const double error = relative_error(rows[p], truth[p]);
    errors.mean += error / static_cast<double>(truth.size());
    errors.worst = std::max(errors.worst, error);
  }
  return errors;
}

// Equal keys show no angle under either pairing, so the model's own need not be known.
double rope_angle(std::span<const float> keys, std::span<const float> truth, size_t channels,
                  size_t turned) {
  const size_t pairs = std::min(turned, channels) / 2;
  return std::max(angle_of_pairing(keys, truth, channels, pairs, 2, 1),
                  angle_of_pairing(keys, truth, channels, pairs, 1, pairs));
}

double most_rope_angle(Coarseness coarseness, bool is_lossy) {
  return is_lossy ? kMostLossyAngle : kLimits[static_cast<size_t>(coarseness)].angle;
}

}  // namespace kvtrie
