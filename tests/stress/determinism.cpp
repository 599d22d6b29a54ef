// `./run stress` builds this with each compiler and setting, against the codec alone. Every build
// and target must write the very same blocks and read them back, so each can read what any other
// wrote.

#include <random>

#include "codec/block_decoder.h"
#include "codec/block_encoder.h"

namespace kvtrie {
namespace {

constexpr uint64_t kExpectedHash = 0x49709b1b98dd1bbe;

// Made with integers alone. Each row is an earlier one with its low bits changed, and a few values
// are any pattern at all.
Bytes content_of(PlaneShape plane, size_t rows) {
  std::mt19937_64 random(static_cast<uint64_t>(plane.type));
  const size_t words = plane.row_bytes / 2;
  const uint64_t noise = is_quantised(plane.type) ? 0x0101 : 0x3f;
  std::vector<uint16_t> content(words * rows);
  for (size_t r = 0; r < rows; ++r) {
    const size_t earlier = r == 0 ? 0 : random() % r;
    for (size_t c = 0; c < words; ++c) {
      const uint64_t bits = random();
      const uint64_t value =
          r == 0 ? (bits & 0x87ff) | 0x3800 : content[earlier * words + c] ^ (bits & noise);
      content[r * words + c] = static_cast<uint16_t>(bits >> 48 < 4 ? bits >> 16 : value);
    }
  }
  return {bytes_of(content).begin(), bytes_of(content).end()};
}

bool agrees(const Kernels& kernels) {
  uint64_t hash = 0;
  for (auto id = static_cast<uint8_t>(ElementType::kF32);
       id <= static_cast<uint8_t>(kLastElementType); ++id) {
    const auto type = static_cast<ElementType>(id);
    const PlaneShape plane{.type = type,
                           .row_bytes = traits(type).unit_bytes * (is_quantised(type) ? 5 : 176)};
    const BlockShape shape{.planes = {&plane, 1}, .rows = 300};
    const Bytes content = content_of(plane, shape.rows);
    BlockEncoder encoder(kernels);
    const ByteView coded = encoder.encode(shape, content);
    Bytes decoded(content.size());
    BlockDecoder(kernels).decode(shape, coded, decoded);
    if (decoded != content || coded[0] != static_cast<uint8_t>(BlockMethod::kPredicted)) {
      fmt::print("{}: {} was not predicted, or did not come back\n", kernels.target,
                 traits(type).name);
      return false;
    }
    for (const uint8_t byte : coded) hash = (hash ^ byte) * 0x100000001b3;  // FNV-1a
  }
  fmt::print("{}: {:#x}\n", kernels.target, hash);
  return hash == kExpectedHash;
}

}  // namespace
}  // namespace kvtrie

int main() try {
  bool all_agree = true;
  for (const kvtrie::Kernels& kernels : kvtrie::all_kernels())
    all_agree = kvtrie::agrees(kernels) && all_agree;
  return all_agree ? 0 : 1;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
