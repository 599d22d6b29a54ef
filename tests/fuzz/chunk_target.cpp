// This fuzzes the profiled chunks of the LMCache plug-in.

#include <cmath>
#include <cstdlib>
#include <numeric>

#include "codec/profile/strip_frame.h"
#include "tests/fuzz/targets.h"
#include "tests/support/bases.h"
#include "tools/formats/lmcache/profiled_chunk.h"

namespace kvtrie::test {
namespace {

constexpr uint32_t kWidth = 32;
constexpr ChunkLayout kLayout{
    .plane = {.type = ElementType::kF32, .row_bytes = 4 * kWidth}, .layers = 1, .rows = 32};
constexpr std::string_view kName = "chunk";

Frame rope_frame() {
  Frame frame{.order = std::vector<uint16_t>(kWidth)};
  std::iota(frame.order.begin(), frame.order.end(), 0);
  for (uint32_t pair = 0; pair < kWidth / 2; ++pair) frame.turns.push_back(600'000'011U >> pair);
  return frame;
}

ProfileFile made_up_profile() {
  ProfileFile file({}, 1);
  const SectionKind kind{.widths = {kWidth, kWidth}};
  Basis basis = made_up_basis(2, kWidth, rope_frame());
  for (BasisPlane& plane : basis.planes) {
    std::ranges::fill(plane.means, 4);
    plane.limit = 100;
  }
  file.add(kind, 0, encode_basis(basis), PredictorRole::kBasis);
  file.set_calibration({{.step_level = -16, .kl = 0.001F}, {.step_level = 0, .kl = 0.01F}});
  return file;
}

const ChunkProfile& chunk_profile() {
  static const ChunkProfile profile(made_up_profile());
  return profile;
}

// Returns rows that lie near the profile's means, with RoPE from this position on.
std::vector<float> rows_from(uint32_t position) {
  const Frame frame = rope_frame();
  std::vector<float> values;
  for (uint32_t row = 0; row < 2 * kLayout.rows; ++row) {
    for (const uint32_t turn : frame.turns) {
      const Angle angle = angle_of((position + row % kLayout.rows) * turn);
      const float size = 4 + std::sin(static_cast<float>(values.size()));
      values.push_back(size * (angle.cosine - angle.sine));
      values.push_back(size * (angle.cosine + angle.sine));
    }
  }
  return values;
}

}  // namespace

void fuzz_chunk(ByteView input) {
  // Only a fuzzing build lets a changed chunk past its checksum, so the runs are also tried alone.
  for (const bool has_header : {true, false}) {
    survives_damage([&] {
      const ChunkHeader header =
          has_header ? read_chunk_header(kName, input)
                     : ChunkHeader{.profile = chunk_profile().id(), .kl = 1, .runs = input};
      Bytes content(kLayout.size_bytes());
      ProfiledChunkCoder().decode(header, chunk_profile(), kLayout, content);
    });
  }
}

std::vector<Bytes> chunk_seeds() {
  std::vector<Bytes> seeds;
  for (const uint32_t position : {0U, kLayout.rows}) {
    const std::optional<Bytes> chunk = ProfiledChunkCoder().encode(
        kName, chunk_profile(), kLayout, bytes_of(rows_from(position)), {.kl = 0.002F});
    if (!chunk) std::abort();
    const ByteView runs = read_chunk_header(kName, *chunk).runs;
    seeds.push_back(*chunk);
    seeds.emplace_back(runs.begin(), runs.end());
  }
  return seeds;
}

}  // namespace kvtrie::test
