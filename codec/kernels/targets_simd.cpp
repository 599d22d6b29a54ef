#include <fmt/ranges.h>
#include <hwy/highway.h>

#include <cstdlib>

#include "codec/error.h"
#include "codec/kernels/targets.h"

namespace kvtrie {
namespace {

std::vector<Kernels> find_kernels() {
  std::vector<Kernels> found;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::GetChosenTarget().Update(target);
    found.push_back({.target = hwy::TargetName(target),
                     .range = simd_range_kernels(),
                     .predictor = simd_predictor_kernels(),
                     .quick = simd_quick_kernels(),
                     .loops = simd_loop_kernels(),
                     .matrix = simd_matrix_kernels(),
                     .strip = simd_strip_kernels(),
                     .transform = simd_transform_kernels(),
                     .coefficients = simd_coefficient_kernels(),
                     .band = simd_band_kernels(),
                     .state = simd_state_kernels(),
                     .forward = simd_forward_kernels()});
  }
  hwy::GetChosenTarget().Update(hwy::SupportedTargets());
  found.push_back({.target = "scalar",
                   .range = scalar_range_kernels(),
                   .predictor = scalar_predictor_kernels(),
                   .quick = scalar_quick_kernels(),
                   .loops = scalar_loop_kernels(),
                   .matrix = scalar_matrix_kernels(),
                   .strip = scalar_strip_kernels(),
                   .transform = scalar_transform_kernels(),
                   .coefficients = scalar_coefficient_kernels(),
                   .band = scalar_band_kernels(),
                   .state = scalar_state_kernels(),
                   .forward = scalar_forward_kernels()});
  return found;
}

const Kernels& choose_kernels() {
  const char* const wanted = std::getenv("KVTRIE_SIMD");
  std::vector<std::string> names;
  for (const Kernels& kernels : all_kernels()) {
    if (wanted == nullptr || *wanted == '\0' || kernels.target == wanted) return kernels;
    names.push_back(kernels.target);
  }
  fail(ErrorKind::kInvalidArgument, "KVTRIE_SIMD names no target of this CPU; choose from {}",
       fmt::join(names, ", "));
}

}  // namespace

const std::vector<Kernels>& all_kernels() {
  static const std::vector<Kernels> kernels = find_kernels();
  return kernels;
}

const Kernels& default_kernels() {
  static const Kernels& kernels = choose_kernels();
  return kernels;
}

}  // namespace kvtrie
