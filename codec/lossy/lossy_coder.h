#pragma once

// The lossy codec is a transform codec for the rows of a KV cache. format/codecs/lossy decides
// which rows it gets, and LossyCoder codes them one block at a time, in these stages:
//
//   natural_rows.h  undoes RoPE and the Hadamard transform, which gives **natural** rows;
//   analysis.h      takes all of a token's planes to one row of **coefficients**;
//   quantiser.h     rounds those to integer **codes**, each row with a step of its own;
//   code_stream.h   range-codes the codes;
//   synthesis.h     takes coefficients back to planes.
//
// The transform is a trained **basis** (basis.h), weighted so that an error of one size harms the
// model's output alike in every coefficient. A **tile** is 16 coefficients, and a **spread** is a
// coefficient's usual size. A **level** n stands here for a step or a spread of 2^(n / 8), and has
// nothing to do with the user's coding level. A **refinement** is a block that codes what another
// lossy block, its **base**, has lost. A **quick** block decodes about twice as fast, with products
// of bytes and a code that suits SIMD, for a slightly larger error.
//
// Only encoding loses anything. A block decodes to the same bytes on every CPU, and to finite
// values whatever it holds. A row refers only to earlier ones, so a block can be cut short without
// quantising it again.

#include "codec/lossy/code_stream.h"
#include "codec/lossy/natural_rows.h"
#include "codec/lossy/quantiser.h"

namespace kvtrie {

// A lossy block has all the planes of its rows, and at most this many values (spec, "Limits").
constexpr size_t max_lossy_values(BasisLayout layout) {
  return layout == BasisLayout::kWide ? size_t{1} << 25 : 10'000'000;
}

// Encodes and decodes lossy blocks (spec, "Lossy blocks"). It keeps its working memory from block
// to block, and serves one thread. The planes must be those of the basis, and of types that can be
// lossy.
class LossyCoder {
 public:
  explicit LossyCoder(const Kernels& kernels = default_kernels())
      : kernels_(kernels),
        natural_(kernels),
        analysis_(kernels),
        synthesis_(kernels),
        quantiser_(kernels),
        stream_(kernels),
        decoded_(kernels) {}

  // Returns the coded block, which has been read back and is valid until the next call that codes.
  // Values that are not finite count as 0.
  ByteView encode(const BlockShape& shape, ByteView content, const LossyAids& aids,
                  Fineness fineness);
  // Fills `content`. `coded` is untrusted: a malformed block throws.
  void decode(const BlockShape& shape, ByteView coded, ByteSpan content, const LossyAids& aids);
  // Decodes the block that was encoded last, without parsing its codes again.
  void decode_last(const BlockShape& shape, ByteSpan content, const LossyAids& aids);
  // Returns a block that decodes to the first `kept` of the `rows` rows of `coded`.
  ByteView shorten(const LoadedBasis& basis, ByteView coded, size_t rows, size_t kept);

  // Returns the rows' unquantised coefficients, at least `tiles` tiles deep, for a trainer. They
  // are valid until the next call.
  const Analysis& analyse(const BlockShape& shape, ByteView content, const LossyAids& aids,
                          size_t tiles);
  // Adds the symbols of the block that was encoded last to `counts`.
  void count_symbols(const Basis& basis, std::span<SizeCounts> counts) {
    TileCoder().count(basis, rows_, counts);
  }

 private:
  // Gives the analysis its rows.
  void load(const BlockShape& shape, ByteView content, const LossyAids& aids);
  // Goes on from the head that `product` names, through that many channels.
  void multiply_heads(HeadProduct product, size_t channels) const;

  const Kernels& kernels_;
  NaturalRows natural_;
  Analysis analysis_;
  Synthesis synthesis_;
  Quantiser quantiser_;
  CodeStream stream_;
  QuantisedRows rows_;
  QuantisedRows read_back_;
  Coefficients decoded_;
  AlignedVector<float> means_;
  Scratch<float> weighted_;
  Scratch<float> natural_rows_;
};

// Returns, by plane and row, the size of the largest value or a bound on it. That is not finite if
// a value is not.
std::vector<float> largest_values(const BlockShape& shape, ByteView content);

// Returns whether each row has only finite values within its planes' limits, and not only zeros.
// Others are better stored exactly.
std::vector<bool> ordinary_rows(const BlockShape& shape, ByteView content, const Basis& basis);

}  // namespace kvtrie
