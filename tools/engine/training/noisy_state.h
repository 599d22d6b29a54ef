#pragma once

#include "codec/train/basis_trainer.h"
#include "format/records/cache_layout.h"

namespace kvtrie {

// This is a head of one of a state's sections.
struct ProbedHead : HeadSlice {
  size_t section = 0;  // in the state's layout
};

// This is a saved state with a fixed noise in some of its rows, each part of which can be added or
// subtracted (codec/train/sign_design.h).
class NoisyState {
 public:
  struct Noise {
    double size = 0;  // Each value moves by this much, up or down. With 0, the row stays as it is.
    uint32_t part = 0;
  };
  // `head` indexes the heads, and `row` counts in its section.
  using NoiseOf = std::function<Noise(size_t head, uint32_t row)>;

  // The heads of a plane must be adjacent, and in order. The arguments must outlive this object.
  NoisyState(ByteView file, const CacheLayout& layout, std::span<const ProbedHead> heads,
             const NoiseOf& noise_of, uint32_t seed);

  // Returns the state with the noise of each part added, or else subtracted. It is valid until the
  // next call.
  ByteView with_signs(const std::vector<bool>& adds);

 private:
  struct NoisyPlane {
    std::span<const ProbedHead> heads;
    std::array<Bytes, 2> rows;    // with the noise subtracted, and with it added
    std::vector<uint32_t> parts;  // by row and head
  };

  const CacheLayout& layout_;
  std::vector<NoisyPlane> planes_;
  Bytes file_;
};

}  // namespace kvtrie
