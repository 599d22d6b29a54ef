#pragma once

#include "codec/lossy/code_stream.h"
#include "codec/lossy/natural_rows.h"
#include "codec/lossy/quantiser.h"
#include "codec/lossy/transform.h"

namespace kvtrie {

// A lossy block has all the planes of its rows, and at most so many values (spec, "Limits").
constexpr size_t kMaxLossyValues = 10'000'000;

// The `lossy` codec (spec, "Lossy blocks"). It keeps its working memory from block to block, and
// serves one thread. The planes must be those of the basis, and of types that can be lossy.
class LossyCoder {
 public:
  explicit LossyCoder(const Kernels& kernels = default_kernels())
      : natural_(kernels), transform_(kernels), quantiser_(kernels) {}

  // Values that are not finite count as 0. The result has been read back, and is valid until the
  // next call that codes.
  ByteView encode(const BlockShape& shape, ByteView content, const LossyAids& aids,
                  Fineness fineness);
  // Fills `content`. `coded` is untrusted: a malformed block throws.
  void decode(const BlockShape& shape, ByteView coded, ByteSpan content, const LossyAids& aids);
  // The same for the block that was encoded last, whose codes are not read again.
  void decode_last(const BlockShape& shape, ByteSpan content, const LossyAids& aids);
  // A block that decodes to the first `kept` of this one's rows.
  ByteView shorten(const Basis& basis, ByteView coded, size_t rows, size_t kept);

  // For a trainer. The coefficients, by row, are valid until the next call.
  std::span<float> analyse(const BlockShape& shape, ByteView content, const LossyAids& aids);
  // Adds the symbols of the block that was encoded last.
  void count_symbols(const Basis& basis, std::span<SizeCounts> counts) {
    stream_.count(basis, rows_, counts);
  }

 private:
  NaturalRows natural_;
  Transform transform_;
  Quantiser quantiser_;
  CodeStream stream_;
  QuantisedRows rows_;
  QuantisedRows read_back_;
  Coefficients decoded_;
  AlignedVector<float> means_;
  Scratch<float> analysed_;
};

// By plane and row: the size of the largest value, or a bound on it. Not finite if a value is not.
std::vector<float> largest_values(const BlockShape& shape, ByteView content);

// Whether each row has only finite values within its planes' limits, and not only zeros. Others
// are better stored exactly.
std::vector<bool> ordinary_rows(const BlockShape& shape, ByteView content, const Basis& basis);

}  // namespace kvtrie
