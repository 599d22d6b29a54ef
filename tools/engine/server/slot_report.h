#pragma once

#include <cstdint>
#include <optional>

namespace kvtrie {

// This is what the route /slots tells of one slot.
struct SlotReport {
  bool is_busy = false;
  int64_t task = -1;  // This numbers the last request that ran in the slot.
  std::optional<uint32_t> tokens;
};

}  // namespace kvtrie
