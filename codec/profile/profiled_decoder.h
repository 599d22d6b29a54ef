#pragma once

#include "codec/profile/layer_history.h"
#include "codec/profile/surprise_model.h"

namespace kvtrie {

// Decodes the planes of profiled blocks.
class ProfiledDecoder {
 public:
  void begin_block(StreamReader& streams, size_t rows) {
    read_references(streams, rows, references_);
  }
  // Decodes the patterns of `plane`, whose leftover bytes must be in place already.
  void decode_plane(StreamReader& streams, RangeDecoder& coder, LayerHistory& history,
                    const Kernels& kernels, PlaneValues& plane);

 private:
  References references_;
  SurpriseModel model_;
  std::vector<int32_t> levels_;
  Scratch<float> floats_;
  Scratch<uint16_t> patterns_;
};

}  // namespace kvtrie
