#pragma once

#include <algorithm>

#include "codec/lossy/basis.h"

namespace kvtrie {

// The outputs of a basis's matrices have consecutive **positions**, which count tiles: those of the
// places come first, and then all the joined ones. Their inputs have consecutive **slots**.
struct MatrixWiring {
  uint32_t first_position = 0;  // of its outputs
  uint32_t first_slot = 0;
  uint32_t joined_position = 0;  // of its joined inputs
  std::vector<uint32_t> tiles;   // of the coefficients that are its other inputs, in order

  // Returns how many of those a row with that many tiles has.
  size_t tiles_within(size_t row_tiles) const {
    return static_cast<size_t>(std::ranges::lower_bound(tiles, row_tiles) - tiles.begin());
  }
};

// A Wiring says where each matrix of a basis has its inputs and its outputs.
struct Wiring {
  Wiring() = default;
  explicit Wiring(const Basis& basis);

  uint32_t place_tiles = 0;
  uint32_t positions = 0;
  uint32_t slots = 0;
  std::vector<MatrixWiring> matrices;
  // These give the slot of each tile of coefficients, and of each position after the places. The
  // residual has the slot after the last, which no matrix reads.
  std::vector<uint32_t> coefficient_slots;
  std::vector<uint32_t> joined_slots;
  // A wide basis has a tile of coefficients for each tile of places, which is its residual.
  std::vector<uint32_t> residual_tiles;
};

// Returns the exponent that brings a row's length to between 2^14 and 2^15, less a little.
// Orthogonal matrices keep it there, so its features fit in 16 bits.
int feature_exponent(float squared_length);

}  // namespace kvtrie
