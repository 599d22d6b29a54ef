#include "codec/predict/reference_rows.h"

#include <algorithm>

namespace kvtrie {
namespace {

// A sketch is filled from runs of adjacent channels.
constexpr size_t kRun = kChannelMultiple;
constexpr size_t kRunsInSketch = sizeof(Sketch) * 8 / kRun;

void sketch_run(const PlaneValues& plane, size_t channel, size_t slot, const Kernels& kernels,
                std::span<Sketch> sketches) {
  std::array<uint8_t, size_t{kMaxBlockRows} * kRun * 2> patterns;  // NOLINT(*-member-init)
  std::array<float, size_t{kMaxBlockRows} * kRun> values;          // NOLINT(*-member-init)
  const size_t rows = sketches.size();
  for (size_t r = 0; r < rows; ++r) {
    std::copy_n(plane.values(r) + 2 * channel, 2 * kRun, &patterns[r * 2 * kRun]);
  }
  kernels.predictor.widen_tamed(plane.value_half(), patterns.data(), rows * kRun, values.data());
  std::array<float, kRun> means{};
  kernels.loops.sum_channels(values.data(), rows, kRun, means.data());
  for (float& mean : means) mean /= static_cast<float>(rows);
  for (size_t r = 0; r < rows; ++r) {
    std::array<uint8_t, kRun> above{};
    for (size_t i = 0; i < kRun; ++i) above[i] = values[r * kRun + i] > means[i] ? 1 : 0;
    // The order of the bits does not matter, so each stays in its byte.
    const uint64_t bits = load<uint64_t>(above.data()) | load<uint64_t>(above.data() + 8) << 1;
    sketches[r][slot / 4] |= bits << (slot % 4 * 2);
  }
}

}  // namespace

Distances find_reference_rows(std::span<const PlaneValues> planes, const Kernels& kernels) {
  const size_t rows = planes.front().rows();
  size_t runs = 0;
  for (const PlaneValues& plane : planes) runs += plane.width() / kRun;
  const size_t slots = std::min(runs, kRunsInSketch);
  std::vector<Sketch> sketches(rows);
  size_t plane = 0;
  size_t runs_before = 0;
  for (size_t slot = 0; slot < slots; ++slot) {
    const size_t run = (2 * slot + 1) * runs / (2 * slots);
    while (run >= runs_before + planes[plane].width() / kRun) {
      runs_before += planes[plane++].width() / kRun;
    }
    sketch_run(planes[plane], (run - runs_before) * kRun, slot, kernels, sketches);
  }
  Distances distances(rows, 1);
  distances[0] = 0;
  // The previous row is a predictor already, so it is no candidate.
  for (size_t r = 2; r < rows; ++r) {
    distances[r] = static_cast<uint16_t>(
        r - kernels.loops.nearest_sketch(sketches.data(), r - 1, sketches[r]));
  }
  return distances;
}

}  // namespace kvtrie
