#include "codec/lossy/wiring.h"

namespace kvtrie {

Wiring::Wiring(const Basis& basis) : place_tiles(static_cast<uint32_t>(basis.places() / kTile)) {
  for (const BasisMatrix& matrix : basis.matrices) {
    matrices.push_back(
        {.first_position = positions,
         .first_slot = slots,
         .joined_position = place_tiles + static_cast<uint32_t>(joined_slots.size())});
    for (uint32_t tile = 0; tile < matrix.joined; ++tile) joined_slots.push_back(slots + tile);
    positions += matrix.outputs;
    slots += matrix.inputs;
  }
  if (basis.layout == BasisLayout::kWide) residual_tiles.resize(place_tiles);
  for (uint32_t tile = 0; tile < basis.tiles(); ++tile) {
    const uint32_t chain = basis.chains[tile];
    if (basis.is_residual(tile)) {
      residual_tiles[chain - matrices.size()] = tile;
      coefficient_slots.push_back(slots);
      continue;
    }
    MatrixWiring& wires = matrices[chain];
    coefficient_slots.push_back(wires.first_slot + basis.matrices[chain].joined +
                                static_cast<uint32_t>(wires.tiles.size()));
    wires.tiles.push_back(tile);
  }
}

int feature_exponent(float squared_length) {
  const auto field = static_cast<int>(std::bit_cast<uint32_t>(squared_length * 1.0625F) >> 23);
  return 14 - ((std::max(field, 64) - 127) >> 1);
}

}  // namespace kvtrie
