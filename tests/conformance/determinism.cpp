// `./run matrix` builds this with each compiler and setting, against the codec alone. Every build
// and target must write the very same blocks and read them back, so each can read what any other
// wrote.

#include <random>

#include "codec/model/token_coder.h"
#include "tests/support/bases.h"
#include "tests/support/blocks.h"
#include "tests/support/echoes.h"
#include "tests/support/models.h"

namespace kvtrie::test {
namespace {

constexpr uint64_t kExpectedHash = 0x5948a246861da41a;

// Two planes, made with integers alone. With `repeats`, each row is an earlier one with its low
// bits changed; without, the second plane is the first so changed. A few values are any pattern at
// all.
Bytes content_of(PlaneShape plane, size_t rows, bool repeats) {
  std::mt19937_64 random(static_cast<uint64_t>(plane.type));
  const size_t words = plane.row_bytes / 2;
  const uint64_t noise = is_quantised(plane.type) ? 0x0011 : 0x3f;
  std::vector<uint16_t> content(2 * rows * words);
  for (size_t r = 0; r < 2 * rows; ++r) {
    const bool is_new = repeats ? r % rows == 0 : r < rows;
    const size_t earlier = is_new ? 0 : r - (repeats ? 1 + random() % (r % rows) : rows);
    for (size_t c = 0; c < words; ++c) {
      const uint64_t bits = random();
      const uint64_t value =
          is_new ? (bits & 0x87ff) | 0x3800 : content[earlier * words + c] ^ (bits & noise);
      content[r * words + c] = static_cast<uint16_t>(bits >> 48 < 4 ? bits >> 16 : value);
    }
  }
  return {bytes_of(content).begin(), bytes_of(content).end()};
}

void add_to(uint64_t& hash, ByteView bytes) {
  for (const uint8_t byte : bytes) hash = (hash ^ byte) * 0x100000001b3;  // FNV-1a
}

// A lossy block and a refinement of it, as they are coded and decoded.
void add_lossy(ElementType type, Fineness fineness, const Kernels& kernels, uint64_t& hash) {
  const std::vector planes(2, plane_of(type, 192));
  const BlockShape shape{.planes = planes, .rows = 150};
  const Bytes content = content_of(planes[0], shape.rows, true);
  LossyCoder coder(kernels);
  Bytes base;
  for (const size_t ages : {0U, 150U}) {
    const Basis square = made_up_basis(2, 192, frame_of(64, Turning::kHalves), 0, ages);
    const LoadedBasis basis(type == ElementType::kBf16 ? made_wide(square) : square);
    const LossyAids aids{
        .basis = &basis, .origin = {.position = 100'000, .rotated = true}, .base = base};
    const ByteView coded = coder.encode(shape, content, aids, fineness);
    Bytes decoded(content.size());
    coder.decode(shape, coded, decoded, aids);
    add_to(hash, coded);
    add_to(hash, decoded);
    base = decoded;
  }
}

// The pass's K and V, and its probabilities, also where its numbers overflow.
void add_model(const Kernels& kernels, uint64_t& hash) {
  const std::vector<Token> tokens = made_up_text(70, 1);
  for (const bool wild : {false, true}) {
    ThreadPool pool(2);
    PortableModel model(made_up_weights(small_shape(), 1, wild), pool, kernels);
    for (const ElementType type : {ElementType::kF32, ElementType::kQ8}) {
      for (const Bytes& plane : cache_of(model, tokens, type)) add_to(hash, plane);
    }
    add_to(hash, encode_tokens(model, tokens, [](size_t) {}));
  }
}

// Returns whether a predictor that is loaded as bytes codes a block as it does as words.
bool bytes_agree(const Kernels& kernels) {
  const std::vector planes(2, plane_of(ElementType::kF16, 176));
  const BlockShape shape{.planes = planes, .rows = 150};
  const Bytes content = content_of(planes[0], shape.rows, false);
  Predictor words = echo_predictor(2, 176, frame_of(176, Turning::kNone));
  for (PlanePredictor& plane : words) {
    // Half of the features are then too large for a byte.
    plane.feature_scales.assign(176, 0x1p7F);
    plane.sum_scales.assign(176, 0x1p-13F);
    plane.levels.assign(176, -12);
    for (int16_t& weight : plane.weights) weight = static_cast<int16_t>(weight / 256);
  }
  const Predictor bytes =
      read_predictor(stored_form(words), std::array{176U, 176U}, run_serially, true);
  const Bytes coded = encode(shape, content, {.predictor = &words}, kernels);
  return bytes.front().has_bytes() && method_of(coded) == BlockMethod::kProfiled &&
         encode(shape, content, {.predictor = &bytes}, kernels) == coded;
}

// Returns whether the block was a quick one, and came back.
bool add_quick(ElementType type, const Kernels& kernels, uint64_t& hash) {
  const std::vector planes(2, plane_of(type, 224));
  const BlockShape shape{.planes = planes, .rows = 300};
  std::mt19937_64 random(1);  // NOLINT(*-random-generator-seed)
  // Floats lie between 0.125 and 2 in size. Every seventeenth word of q8_0 is a scale.
  const uint64_t base = type == ElementType::kBf16 ? 0x3e00 : 0x3000;
  const uint64_t mask = type == ElementType::kBf16  ? 0x81ff
                        : type == ElementType::kF16 ? 0x8fff
                                                    : 0x0f3f;
  std::vector<uint16_t> words(shape.size_bytes() / 2);
  for (uint16_t& word : words) word = static_cast<uint16_t>((random() & mask) | base);
  for (size_t scale = 0; is_quantised(type) && scale < words.size(); scale += 17)
    words[scale] = static_cast<uint16_t>(0x2000 | (words[scale] & 0xff));
  const Bytes coded = encode(shape, bytes_of(words), {.effort = Effort::kQuick}, kernels);
  add_to(hash, coded);
  return is_quick_block(coded) &&
         std::ranges::equal(decode(shape, coded, {}, kernels), bytes_of(words));
}

bool agrees(const Kernels& kernels) {
  uint64_t hash = 0;
  for (const ElementType type : kCacheTypes) {
    const uint32_t width = is_quantised(type) ? 192 : 176;
    const std::vector planes(2, plane_of(type, width));
    const BlockShape shape{.planes = planes, .rows = 150};
    const Bytes base = content_of(planes[0], shape.rows, false);
    Predictor predictor =
        echo_predictor(2, width, frame_of(is_quantised(type) ? 64 : 176, Turning::kHalves));
    for (PlanePredictor& plane : predictor) {
      if (!is_quantised(type)) break;
      plane.feature_scales.assign(width, 0x1p6F);
      plane.sum_scales.assign(width, 0x1p-20F);
    }
    const std::array<std::pair<BlockMethod, Against>, 3> ways{
        {{BlockMethod::kPredicted, {}},
         {BlockMethod::kProfiled,
          {.predictor = &predictor, .origin = {.position = 100'000, .rotated = true}}},
         {BlockMethod::kNearCopy, {.base = base}}}};
    for (const auto& [method, against] : ways) {
      Bytes content = content_of(planes[0], shape.rows, method == BlockMethod::kPredicted);
      if (method == BlockMethod::kNearCopy) disturb(type, content, 1);
      const Bytes coded = encode(shape, content, against, kernels);
      if (method_of(coded) != method || decode(shape, coded, against, kernels) != content) {
        fmt::print("{}: {} was not coded by method {}, or did not come back\n", kernels.target,
                   traits(type).name, static_cast<int>(method));
        return false;
      }
      add_to(hash, coded);
    }
    if (can_be_quick(plane_of(type, 224)) && !add_quick(type, kernels, hash)) {
      fmt::print("{}: {} was not quick, or did not come back\n", kernels.target, traits(type).name);
      return false;
    }
    if (!takes_floats(planes[0])) continue;
    add_lossy(type, {.level = -8}, kernels, hash);
    add_lossy(type, {.level = -8, .least_quick_values = 0}, kernels, hash);
  }
  if (!bytes_agree(kernels)) {
    fmt::print("{}: a predictor's bytes and its words gave different blocks\n", kernels.target);
    return false;
  }
  add_model(kernels, hash);
  fmt::print("{}: {:#x}\n", kernels.target, hash);
  return hash == kExpectedHash;
}

}  // namespace
}  // namespace kvtrie::test

int main() try {
  bool all_agree = true;
  for (const kvtrie::Kernels& kernels : kvtrie::all_kernels())
    all_agree = kvtrie::test::agrees(kernels) && all_agree;
  return all_agree ? 0 : 1;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
