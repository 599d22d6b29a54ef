#include "tools/engine/training/noisy_state.h"

#include <algorithm>
#include <random>

#include "codec/predict/float_rows.h"
#include "format/records/row_io.h"

namespace kvtrie {

NoisyState::NoisyState(ByteView file, const CacheLayout& layout, std::span<const ProbedHead> heads,
                       const NoiseOf& noise_of, uint32_t seed)
    : layout_(layout), file_(file.begin(), file.end()) {
  std::mt19937_64 random(seed);
  FloatRows floats(default_kernels());
  for (size_t first = 0; first < heads.size(); first += planes_.back().heads.size()) {
    const Section& section = layout.sections[heads[first].section];
    const Plane& plane = section.planes[heads[first].plane];
    const uint32_t width = plane.shape.width();
    NoisyPlane& noisy =
        planes_.emplace_back(NoisyPlane{.heads = heads.subspan(first, width / heads[first].size)});
    noisy.rows[0].resize(size_t{section.rows} * plane.shape.row_bytes);
    gather_rows(MemorySource(file), section, plane, 0, noisy.rows[0]);
    noisy.rows[1] = noisy.rows[0];
    std::vector<float> noise(width);
    std::vector<float> values(width);
    for (uint32_t row = 0; row < section.rows; ++row) {
      bool is_noisy = false;
      for (size_t h = 0; const ProbedHead& head : noisy.heads) {
        const Noise wanted = noise_of(first + h++, row);
        noisy.parts.push_back(wanted.part);
        is_noisy = is_noisy || wanted.size != 0;
        const std::array sizes{static_cast<float>(wanted.size), static_cast<float>(-wanted.size)};
        for (uint64_t i = 0, bits = 0; i < head.size; ++i) {
          bits = i % 64 == 0 ? random() : bits >> 1;
          noise[head.first + i] = sizes[bits & 1];
        }
      }
      if (!is_noisy) continue;
      const size_t at = size_t{row} * plane.shape.row_bytes;
      floats.widen(plane.shape, &noisy.rows[0][at], values.data());
      for (uint32_t i = 0; i < width; ++i) values[i] -= noise[i];
      floats.narrow(plane.shape, values.data(), &noisy.rows[0][at]);
      for (uint32_t i = 0; i < width; ++i) values[i] += 2 * noise[i];
      floats.narrow(plane.shape, values.data(), &noisy.rows[1][at]);
    }
  }
}

ByteView NoisyState::with_signs(const std::vector<bool>& adds) {
  MemorySink sink(file_);
  Bytes rows;
  for (const NoisyPlane& noisy : planes_) {
    const Section& section = layout_.sections[noisy.heads.front().section];
    const Plane& plane = section.planes[noisy.heads.front().plane];
    // A quantised group that lies across two heads goes with the later one.
    const size_t unit = traits(plane.shape.type).unit_bytes;
    const auto offset_of = [&](size_t head) {
      return head * (plane.shape.row_bytes / unit) / noisy.heads.size() * unit;
    };
    rows.resize(noisy.rows[0].size());
    for (size_t i = 0; i < noisy.parts.size(); ++i) {
      const size_t head = i % noisy.heads.size();
      const size_t at = i / noisy.heads.size() * plane.shape.row_bytes + offset_of(head);
      std::copy_n(&noisy.rows[adds[noisy.parts[i]] ? 1 : 0][at],
                  offset_of(head + 1) - offset_of(head), &rows[at]);
    }
    scatter_rows(sink, section, plane, 0, rows);
  }
  return file_;
}

}  // namespace kvtrie
