#pragma once

#include <functional>

#include "codec/bytes.h"

namespace kvtrie {

class LayerHistory;

// Where a segment's rows came from, as far as a predictor cares.
struct RowOrigin {
  uint32_t position = 0;  // of the first row
  bool rotated = false;   // quantised planes have had their Hadamard transform

  bool operator==(const RowOrigin&) const = default;
};

// What a block may be coded against, beyond its own rows. A decoder needs the aids that the encoder
// had.
struct BlockAids {
  // It has seen the segment's earlier planes, and is shown this block's.
  LayerHistory* history = nullptr;
  // Nearly the same content, of the same shape.
  ByteView base;
  // For a base that depends on the content: the decoder calls this before each plane, with the one
  // before, and it fills in that plane of the base. It is called once more after the last.
  std::function<void(size_t plane, ByteView before)> extend_base;
};

}  // namespace kvtrie
