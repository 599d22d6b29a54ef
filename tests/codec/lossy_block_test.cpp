#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <numeric>

#include "tests/support/bases.h"
#include "tests/support/checks.h"
#include "tests/support/echoes.h"
#include "tests/support/slots.h"

namespace kvtrie::test {
namespace {

constexpr uint32_t kWidth = 64;
constexpr size_t kPlanes = 4;

Basis stored_basis(Turning turning, BasisLayout layout) {
  const Basis basis = made_up_basis(kPlanes, kWidth, frame_of(kWidth, turning));
  return read_basis(encode_basis(layout == BasisLayout::kWide ? made_wide(basis) : basis),
                    std::vector(kPlanes, kWidth), layout);
}

struct Block {
  explicit Block(ElementType type, uint32_t count, Turning turning = Turning::kHalves,
                 BasisLayout layout = BasisLayout::kSquare)
      : planes(kPlanes, plane_of(type, kWidth)),
        rows(count),
        content(cache_like_rows(planes[0], kPlanes * rows, 1)),
        basis(stored_basis(turning, layout)) {}

  BlockShape shape() const { return {.planes = planes, .rows = rows}; }
  LossyAids aids() const {
    return {.basis = &basis, .origin = {.position = 70'000, .rotated = true}};
  }
  Fineness fineness(int level) const {
    return {.level = level, .least_quick_values = is_quick ? 0 : SIZE_MAX};
  }
  Bytes encode(int level) {
    const ByteView coded = coder.encode(shape(), content, aids(), fineness(level));
    REQUIRE(is_quick_block(coded) == is_quick);
    return {coded.begin(), coded.end()};
  }
  Bytes decode(ByteView coded) {
    Bytes decoded(content.size());
    coder.decode(shape(), coded, decoded, aids());
    return decoded;
  }
  double error(ByteView decoded) const {
    return rms_difference(values_of(shape(), content), values_of(shape(), decoded));
  }

  std::vector<PlaneShape> planes;
  uint32_t rows;
  Bytes content;
  LoadedBasis basis;
  LossyCoder coder;
  bool is_quick = GENERATE(false, true);
};

bool is_finite(const BlockShape& shape, ByteView content) {
  return std::ranges::all_of(largest_values(shape, content),
                             [](float value) { return std::isfinite(value); });
}

TEST_CASE("a lossy block's error follows its step, and its size the other way") {
  const auto type =
      GENERATE(ElementType::kF32, ElementType::kF16, ElementType::kBf16, ElementType::kQ8);
  Block block(type, GENERATE(1U, 5U, 132U, 300U),
              GENERATE(Turning::kNone, Turning::kAdjacent, Turning::kHalves),
              GENERATE(BasisLayout::kSquare, BasisLayout::kWide));
  size_t finer_bytes = SIZE_MAX;
  for (const int level : {-32, -16, -4}) {
    INFO(traits(type).name << ", " << block.rows << " rows, level " << level);
    const Bytes coded = block.encode(level);
    const double steps = block.error(block.decode(coded)) / size_of_level(level);
    CHECK(steps > 0.08);
    CHECK(steps < 0.47);
    CHECK(coded.size() < std::exchange(finer_bytes, coded.size()));
  }
}

TEST_CASE("the residual of a wide basis mends matrices that are far from orthogonal") {
  Block block(ElementType::kF32, 40);
  Basis coarse = stored_basis(Turning::kHalves, BasisLayout::kWide);
  for (BasisMatrix& matrix : coarse.matrices) {
    for (size_t i = 0; i < matrix.size(); i += 7) matrix.weights[i] = 0;
  }
  const LoadedBasis basis(std::move(coarse));
  const LossyAids aids{.basis = &basis};
  Bytes decoded(block.content.size());
  block.coder.decode(block.shape(),
                     block.coder.encode(block.shape(), block.content, aids, block.fineness(-48)),
                     decoded, aids);
  CHECK(block.error(decoded) < 0.5 * size_of_level(-48));
}

TEST_CASE("codes far beyond a table's symbols come back") {
  Block block(ElementType::kF16, 40);
  // Every other plane row is 64 times as large, and the model of spreads cannot keep up.
  for (size_t at = 0; at < block.content.size(); at += 2) {
    if (at / block.planes[0].row_bytes % 2 == 0) block.content[at + 1] += 6 << 2;
  }
  CHECK(block.error(block.decode(block.encode(-8))) < 0.5 * size_of_level(-8));
}

TEST_CASE("rows that repeat cost little") {
  Block block(ElementType::kF16, 200, Turning::kNone);
  const size_t distinct_bytes = block.encode(-16).size();
  const size_t row_bytes = block.planes[0].row_bytes;
  for (size_t row = 0; row < kPlanes * block.rows; ++row)
    std::memmove(&block.content[row * row_bytes],
                 &block.content[(row - row % block.rows + row % 20) * row_bytes], row_bytes);
  CHECK(block.encode(-16).size() < distinct_bytes / 2);
}

TEST_CASE("rows are analysed only as deep as they are strong, whatever the basis expects") {
  constexpr uint32_t kChannels = 2048;
  constexpr size_t kRows = 12;
  Basis made = made_up_basis(1, kChannels, frame_of(64, Turning::kNone), 0, 0);
  std::ranges::fill(made.planes[0].means, 0);
  made.importance.clear();
  // The basis expects ever weaker coefficients.
  for (size_t i = 0; i < made.width(); ++i)
    made.spreads[i] = static_cast<int8_t>(16 - static_cast<int>(i / 20));
  const LoadedBasis basis(std::move(made));
  const std::vector planes(1, plane_of(ElementType::kF32, kChannels));
  const BlockShape shape{.planes = planes, .rows = kRows};
  // These rows are equally strong everywhere.
  const Bytes content = cache_like_rows(planes[0], kRows, 1);
  LossyCoder coder;
  Bytes decoded(content.size());
  coder.decode(shape, coder.encode(shape, content, {.basis = &basis}, {.level = -16}), decoded,
               {.basis = &basis});
  CHECK(rms_difference(values_of(shape, content), values_of(shape, decoded)) <
        0.45 * size_of_level(-16));

  const Kernels& kernels = default_kernels();
  Analysis analysis(kernels);
  float* const weighted = analysis.begin(basis, 1);
  std::fill_n(weighted, kChannels, 0.01F);
  analysis.load();
  DepthChoice choice;
  choice.set_basis(basis);
  choice.deepen(analysis, std::array<int8_t, 1>{-16});
  CHECK(analysis.depth(0) < basis.tiles() / 2);
}

TEST_CASE("a strong value far down a row comes back, and does not reach other rows by the mean") {
  constexpr uint32_t kChannels = 4096;
  const size_t ages = GENERATE(0U, 128U);
  Basis made = made_up_basis(1, kChannels, frame_of(64, Turning::kNone), 0, ages);
  made.importance.clear();
  std::ranges::fill(made.age_levels, 0);
  BasisPlane& plane = made.planes[0];
  std::ranges::fill(plane.means, 0);
  // Each coefficient is one channel.
  for (size_t i = 0; i < plane.shapes.size(); ++i)
    plane.shapes[i] = i / plane.head % plane.head == i % plane.head ? 1 : 0;
  made.matrices.assign(kChannels / kTile + 1, {});
  std::iota(made.chains.begin(), made.chains.end(), 0);
  for (BasisMatrix& matrix : std::span(made.matrices).first(made.tiles())) {
    matrix.inputs = matrix.outputs = 1;
    matrix.weights.resize(kTileWeights);
    for (size_t i = 0; i < kTile; ++i) matrix.at(i, i) = 1 << kWeightBits;
  }
  const int strongest = GENERATE(16, 56);
  for (size_t i = 0; i < kChannels; ++i)
    made.spreads[i] = static_cast<int8_t>(strongest - static_cast<int>(i / 50));
  const LoadedBasis basis(std::move(made));

  const std::vector planes(1, plane_of(ElementType::kF32, kChannels));
  const BlockShape shape{.planes = planes, .rows = 128};
  std::vector<float> values = values_of(shape, cache_like_rows(planes[0], shape.rows, 1));
  const size_t first_odd = GENERATE(3072U, 4095U);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] *= size_of_level(basis.spreads[i % kChannels]);
    if (i / kChannels % 2 == 1 && i % kChannels >= first_odd) values[i] += 100;
  }
  LossyCoder coder;
  std::vector<float> decoded(values.size());
  coder.decode(shape, coder.encode(shape, bytes_of(values), {.basis = &basis}, {}),
               writable_bytes_of(decoded), {.basis = &basis});
  float worst = 0;
  for (size_t i = 0; i < values.size(); ++i)
    worst = std::max(worst, std::fabs(values[i] - decoded[i]));
  CHECK(worst < 2);
}

TEST_CASE("a shortened lossy block decodes to the very same first rows") {
  Block block(ElementType::kF16, 150, Turning::kHalves,
              GENERATE(BasisLayout::kSquare, BasisLayout::kWide));
  const Bytes coded = block.encode(-8);
  const std::vector<float> whole = values_of(block.shape(), block.decode(coded));
  block.rows = GENERATE(1U, 71U, 149U);
  block.content.resize(block.shape().size_bytes());
  const ByteView view = block.coder.shorten(block.basis, coded, 150, block.rows);
  const Bytes shorter(view.begin(), view.end());
  const std::vector<float> part = values_of(block.shape(), block.decode(shorter));
  CHECK(std::ranges::equal(part, std::span(whole).first(part.size())));
  CHECK(shorter.size() < coded.size());
}

TEST_CASE("a refinement takes away most of its base's error") {
  Block block(GENERATE(ElementType::kF32, ElementType::kF16, ElementType::kQ8), 30);
  const Bytes base = block.decode(block.encode(0));
  const LoadedBasis refining(
      made_up_basis(kPlanes, kWidth, frame_of(kWidth, Turning::kHalves), 0, 30));
  const LossyAids aids{.basis = &refining, .origin = block.aids().origin, .base = base};
  Bytes refined(base.size());
  block.coder.decode(block.shape(),
                     block.coder.encode(block.shape(), block.content, aids, block.fineness(0)),
                     refined, aids);
  CHECK(block.error(refined) < block.error(base) / 6);
}

TEST_CASE("no content and no damage makes a lossy block decode to a value that is not finite") {
  Block block(GENERATE(ElementType::kF32, ElementType::kF16, ElementType::kBf16, ElementType::kQ8),
              30, Turning::kHalves, GENERATE(BasisLayout::kSquare, BasisLayout::kWide));
  const Bytes sound = block.encode(-8);
  size_t refused = 0;
  for (size_t bit = 0; bit < 8 * sound.size(); bit += bit < 2000 ? 1 : sweep(97, 1)) {
    Bytes coded = sound;
    coded[bit / 8] ^= static_cast<uint8_t>(1 << bit % 8);
    bool finite = true;
    refused += error_of([&] { finite = is_finite(block.shape(), block.decode(coded)); }) ==
                       ErrorKind::kCorrupt
                   ? 1
                   : 0;
    if (!finite) FAIL("bit " << bit);
  }
  CHECK(refused > 500);
  block.content = random_bytes(block.content.size(), 1);
  REQUIRE(!is_finite(block.shape(), block.content));
  for (const int level : {-64, 0, 64})
    CHECK(is_finite(block.shape(), block.decode(block.encode(level))));
}

TEST_CASE("narrowing gives back each finite pattern, and rounds ties to even, on every target") {
  for (const Kernels& kernels : all_kernels()) {
    for (const Half half : {Half::kF16, Half::kBf16}) {
      const uint16_t end = half == Half::kF16 ? 0x7bff : 0x7e00;
      std::vector<float> values;
      std::vector<uint16_t> expected;
      for (uint16_t pattern = 0; pattern < end; ++pattern) {
        const float value = widen(half, pattern);
        values.insert(values.end(), {-value, (value + widen(half, pattern + 1)) / 2});
        expected.insert(expected.end(), {static_cast<uint16_t>(pattern | 0x8000),
                                         static_cast<uint16_t>(pattern + pattern % 2)});
      }
      std::vector<uint16_t> found(values.size());
      kernels.transform.narrow(half, values.data(), values.size(), writable_bytes_of(found).data());
      CHECK((found == expected));
    }
  }
}

}  // namespace
}  // namespace kvtrie::test
