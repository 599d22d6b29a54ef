#pragma once

// This chooses the shape of a model's bases: how the places are cut into groups, how many of their
// components are kept, and how those are joined. spec/rationale.md has the measurements.

#include "codec/lossy/basis.h"

namespace kvtrie {

// With fewer rows for each, joined components would fit these rows and no others.
constexpr size_t kRowsForEachJoined = 8;

// A stage of matrices takes the strongest components of the stage before it.
struct JoinPlan {
  size_t ways = SIZE_MAX;  // Each of its matrices takes from this many.
  size_t most_tiles = 0;   // of a matrix, on average
};

struct BasisPlan {
  BasisLayout layout = BasisLayout::kSquare;
  std::vector<uint32_t> group_tiles;
  size_t kept_tiles = 0;  // of a wide basis: the components that all its groups together keep
  std::vector<JoinPlan> joins;
};

// `layer_tiles` has the size of each layer's K and V together. The basis is square if each layer
// then fits in one group.
BasisPlan plan_base(std::span<const uint32_t> layer_tiles, std::span<const BasisPlane> planes);
BasisPlan plan_refinement(const BasisPlan& base, std::span<const BasisPlane> planes);

// Returns an upper bound on the size of the bases, for rows of that many values.
uint64_t most_basis_bytes(size_t width);
// Returns the number of rows with which all of a basis can be fitted.
size_t enough_basis_rows(size_t width);

}  // namespace kvtrie
