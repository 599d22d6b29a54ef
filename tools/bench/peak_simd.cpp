// Prints, for each SIMD target, the rate of the profile's matrix product and that of its two
// instructions with no memory behind them, in 10^9 multiply-adds a second.

#include <fmt/format.h>

#include <chrono>
#include <functional>

#include "codec/profile/layer_history.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tools/bench/peak_simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace kvtrie::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<int32_t, kTile> kSums;
constexpr hn::Repartition<int16_t, decltype(kSums)> kPairs;

// The compiler must take the vector as used and changed.
HWY_INLINE void touch(hn::Vec<decltype(kSums)>& vector) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2
  asm volatile("" : "+v"(vector.raw));
#else
  hwy::PreventElision(vector);
#endif
}

// The multiplying instruction alone, with no load and no sum.
size_t multiply_in_registers() {
  constexpr size_t kProducts = 1 << 23;
  auto weights = hn::Iota(kSums, 1);
  HWY_UNROLL(16)
  for (size_t i = 0; i < kProducts; ++i) {
    touch(weights);
    const auto pairs = hn::BitCast(kPairs, weights);
    auto product = hn::WidenMulPairwiseAdd(kSums, pairs, pairs);
    touch(product);
  }
  return kProducts * hn::Lanes(kPairs);
}

}  // namespace
}  // namespace kvtrie::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvtrie {
namespace {

HWY_EXPORT(multiply_in_registers);

double rate_of(const std::function<size_t()>& work) {
  const auto start = std::chrono::steady_clock::now();
  const auto count = static_cast<double>(work());
  return count /
         std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count();
}

// A full segment of SmolLM2 at the default level, with the weights coming from memory.
Predictor made_up_predictor() {
  constexpr uint32_t kWidth = 192;
  constexpr uint32_t kDepthTiles = 60;
  Predictor predictor(60, {.frame = {.order = std::vector<uint16_t>(kTile)},
                           .means = std::vector<float>(kWidth),
                           .sum_scales = std::vector<float>(kWidth)});
  uint32_t tiles = 0;
  for (PlanePredictor& plane : predictor) {
    while (plane.depths.size() < kWidth / kTile) {
      plane.depths.push_back(std::min(tiles++, kDepthTiles));
      plane.weights.resize(plane.weights.size() + plane.depths.back() * kTileWeights, 1);
    }
  }
  return predictor;
}

size_t predict_segment(const Predictor& predictor, const Kernels& kernels, LayerHistory& history) {
  PlaneValues plane;
  plane.reset(
      {.type = ElementType::kF16, .row_bytes = static_cast<uint32_t>(2 * predictor[0].width())},
      kMaxBlockRows, kernels);
  std::vector<float> predictions(kMaxBlockRows * kTile);
  history.begin_segment(predictor, kMaxBlockRows, {}, kernels);
  size_t count = 0;
  for (size_t p = 0; p < predictor.size(); ++p) {
    count += history.next_plane(plane).weights.size() * kMaxBlockRows;
    for (size_t strip = 0; strip < history.frame().strips(); ++strip)
      history.predict(strip, predictions.data());
  }
  return count;
}

void print_rates() {
  const Predictor predictor = made_up_predictor();
  const std::vector<Kernels>& kernels = all_kernels();
  size_t index = 0;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::GetChosenTarget().Update(target);
    LayerHistory history;
    double product = 0;
    double peak = 0;
    for (int round = 0; round < 15; ++round) {
      product = std::max(
          product, rate_of([&] { return predict_segment(predictor, kernels[index], history); }));
      peak = std::max(peak, rate_of([&] { return HWY_DYNAMIC_DISPATCH(multiply_in_registers)(); }));
    }
    fmt::print("{}\"{}\": [{:.2f}, {:.2f}]", index == 0 ? "{" : ", ", kernels[index].target,
               product, peak);
    ++index;
  }
  fmt::print("}}\n");
}

}  // namespace
}  // namespace kvtrie

int main() try { kvtrie::print_rates(); } catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
#endif
