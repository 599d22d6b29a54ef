#pragma once

#include <functional>
#include <mutex>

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
  int16_t& at(size_t input, size_t output) {
    return weights[(output / kTile * inputs + input / kTile) * kTileWeights +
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
};

// Of a wide basis's shapes, only the 16 highest bits of each number are stored.
Bytes encode_basis(const Basis& basis);
// Parses a basis for planes of these `widths`. `bytes` are untrusted: malformed ones throw.
Basis read_basis(ByteView bytes, std::span<const uint32_t> widths, BasisLayout layout,
                 const RunJobs& run = run_serially);

// These matrices lead the encoder's way, from rows to coefficients.
struct InverseBasis {
  std::vector<AlignedVector<float>> shapes;  // by plane
  std::vector<TileMatrix> matrices;
};

// The inverse is made when an encoder first asks for it, on any thread.
class LoadedBasis : public Basis {
 public:
  explicit LoadedBasis(Basis basis) : Basis(std::move(basis)) {}
  const InverseBasis& inverse() const;

 private:
  mutable std::once_flag once_;
  mutable InverseBasis inverse_;
};

// Returns the inverses of upper triangular matrices of size `head`, which lie one after another.
AlignedVector<float> invert_shapes(std::span<const float> shapes, size_t head);

}  // namespace kvtrie
