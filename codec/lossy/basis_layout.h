#pragma once

#include <cstdint>

namespace kvtrie {

// In a **square** basis every matrix is square, and only the last one joins others. A **wide** one
// has matrices that keep only their strongest components, so that as many weights span more places.
// What those leave of each place is its **residual**, which is a coefficient too.
enum class BasisLayout : uint8_t { kSquare, kWide };

}  // namespace kvtrie
