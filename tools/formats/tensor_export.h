#pragma once

#include "tools/formats/cache_view.h"

namespace kvtrie {

enum class TensorFormat : uint8_t { kSafetensors, kHdf5 };

// Writes the first `tokens`, or all, in kvtrie's plain layout (spec/interchange.md). Throws if a
// recurrent state or a window does not reach back so far.
void export_tensors(SessionReader& reader, const CacheView& view, std::optional<uint32_t> tokens,
                    TensorFormat format, const OpenSink& open);

}  // namespace kvtrie
