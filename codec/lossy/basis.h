#pragma once

#include <functional>

#include "codec/kernels/transform.h"
#include "codec/lazy_parts.h"
#include "codec/lossy/basis_layout.h"
#include "codec/lossy/symbol_tables.h"
#include "codec/profile/predictor.h"

namespace kvtrie {

// These come from the spec's "Limits" and "Bases".
constexpr uint32_t kMaxHead = 256;
constexpr uint32_t kMaxGroupTiles = 256;
constexpr uint32_t kMaxSquarePlaces = 1U << 19;
constexpr uint32_t kMaxWidePlaces = 1U << 21;
constexpr uint32_t kMaxAges = 4096;

// The first rows of a text draw attention that has nowhere else to go, and are stored exactly.
constexpr uint32_t kSinkRows = 4;

// Returns the size of a step or a spread from its level, which counts eighths of an octave.
float size_of_level(int level);

struct BasisPlane {
  uint32_t index = 0;  // in the section
  Frame frame;
  uint32_t head = 0;
  float limit = 0;  // a row with a larger value is like none that the basis was fitted on
  std::vector<float> means;
  // Each head has an upper triangular matrix that leads from units of effect on the model to
  // natural values.
  AlignedVector<float> shapes;

  size_t width() const { return means.size(); }
};

// The weights are stored by output tile, input tile and weight_index.
struct TileMatrix {
  uint32_t inputs = 0;  // tiles
  uint32_t outputs = 0;
  AlignedVector<int16_t> weights;

  size_t size() const { return kTileWeights * inputs * outputs; }
  // Returns where a tile of weights begins.
  size_t start_of(size_t input_tile, size_t output_tile) const {
    return (output_tile * inputs + input_tile) * kTileWeights;
  }
  // Returns the tiles of one input for as many outputs as a product takes, from `first_output` on,
  // or null past the last. `all` are weights in this matrix's order.
  template <class Weight>
  std::array<const Weight*, kOutputsAtOnce> tiles_at(const AlignedVector<Weight>& all,
                                                     size_t input_tile, size_t first_output) const {
    std::array<const Weight*, kOutputsAtOnce> tiles{};
    for (size_t i = 0; i < kOutputsAtOnce && first_output + i < outputs; ++i)
      tiles[i] = all.data() + start_of(input_tile, first_output + i);
    return tiles;
  }
  int16_t& at(size_t input, size_t output) {
    return weights[start_of(input / kTile, output / kTile) +
                   weight_index(input % kTile, output % kTile)];
  }
};

// This matrix leads from principal components, the strongest first, to what they were found in.
struct BasisMatrix : TileMatrix {
  uint32_t joined = 0;  // This many of its first input tiles are the outputs of a later matrix.
  uint8_t scale = 1;    // Each weight is a multiple of this, which makes it cheaper to store.
};

// A basis is the transform between a token's rows and its coefficients, in which an error of one
// size does the same harm everywhere (spec, "Bases").
struct Basis {
  BasisLayout layout = BasisLayout::kSquare;
  std::vector<BasisPlane> planes;  // in the order of the places
  // Their outputs are, in order, all the places and then the matrices' own joined tiles. One that
  // gives places is a **group**.
  std::vector<BasisMatrix> matrices;
  // Each tile of coefficients is the next input of the matrix with this number. Higher numbers
  // count the tiles of the residual.
  std::vector<uint32_t> chains;
  std::vector<int8_t> spreads;  // the level of each coefficient
  std::vector<SymbolTable> tables;

  // The remaining fields only guide the encoder. The importance is added to a row's step level: a
  // constant, and then a factor for each of the row's first coefficients.
  std::vector<float> importance;
  // Only a basis for refinements has these. They are added to a row's step level by its age, from
  // `first_age` on.
  uint32_t first_age = 0;
  std::vector<int8_t> age_levels;

  size_t width() const { return spreads.size(); }  // of a row of coefficients
  size_t tiles() const { return chains.size(); }
  size_t places() const;
  bool is_residual(size_t tile) const { return chains[tile] >= matrices.size(); }
  // Returns how many tiles must be analysed to know the first `wanted`. A residual depends on all
  // the components.
  uint32_t depth_for(size_t wanted) const;
};

// Of a wide basis's shapes, only the 16 highest bits of each number are stored.
Bytes encode_basis(const Basis& basis);
// Parses a basis for planes of these `widths`. `bytes` are untrusted: malformed ones throw.
Basis read_basis(ByteView bytes, std::span<const uint32_t> widths, BasisLayout layout,
                 const RunJobs& run = run_serially);

// This is a matrix with its weights rounded to bytes (spec, "Quick lossy blocks").
struct ByteMatrix {
  AlignedVector<uint8_t> weights;    // by output tile, input tile and weight_index
  std::vector<int32_t> multipliers;  // by output
};

// Only some uses of a basis need these parts. Each is made when it is first asked for, on any
// thread.
class LoadedBasis : public Basis {
 public:
  explicit LoadedBasis(Basis basis) : Basis(std::move(basis)) {}

  // These two lead the encoder's way, from rows to coefficients.
  const std::vector<AlignedVector<float>>& inverse_shapes() const;  // by plane
  const std::vector<TileMatrix>& inverse_matrices() const;

  // These two are for quick blocks.
  const std::vector<ByteMatrix>& byte_matrices(const TransformKernels& kernels) const;
  const BandTables& band_tables() const;

 private:
  mutable LazyParts<AlignedVector<float>> inverse_shapes_;
  mutable LazyParts<TileMatrix> inverse_matrices_;
  mutable LazyParts<ByteMatrix> byte_matrices_;
  mutable LazyParts<std::unique_ptr<const OwnedBandTables>> band_tables_;
};

// Returns the inverses of upper triangular matrices of size `head`, which lie one after another.
AlignedVector<float> invert_shapes(std::span<const float> shapes, size_t head);

}  // namespace kvtrie
