// kvtrie_loops SLOT: prints, as JSON, the rate of each hot loop and that of its limit, for each
// SIMD target from AVX2 up. The slot is an f16 one of SmolLM2.

#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>

#include "codec/model/weights.h"
#include "format/records/content_hash.h"
#include "format/records/row_io.h"
#include "tools/bench/peaks.h"
#include "tools/formats/cache_format.h"

namespace kvtrie {
namespace {

using Json = nlohmann::ordered_json;
// Returns how many bytes or multiply-adds it did.
using Work = std::function<size_t()>;

constexpr int kRounds = 15;
constexpr size_t kRows = whole_gangs(kMaxBlockRows);

struct Limit {
  const char* name;
  const char* unit;
  Work work;
};

double rate_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  const auto count = static_cast<double>(work());
  return count /
         std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count();
}

Json beside(const Limit& limit, std::string_view name, const Work& work) {
  double rate = 0;
  double most = 0;
  for (int round = 0; round < kRounds; ++round) {
    rate = std::max(rate, rate_of(work));
    most = std::max(most, rate_of(limit.work));
  }
  return {
      {"loop", name}, {"rate", rate}, {"limit", limit.name}, {"most", most}, {"unit", limit.unit}};
}

// The second segment of a slot, in blocks as the writer would make them.
struct Blocks {
  static constexpr size_t kPlanes = 10;

  explicit Blocks(const Source& file) {
    const Section section = import_file(file).layout.sections.at(1);
    if (section.rows < 2 * kMaxBlockRows) throw std::runtime_error("the slot is too short");
    planes.assign(kPlanes, section.planes.front().shape);
    for (size_t first = 0; first + kPlanes <= section.planes.size(); first += kPlanes) {
      const ByteSpan content = contents.emplace_back(shape().size_bytes());
      for (size_t p = 0, size = shape().plane_bytes(0); p < kPlanes; ++p)
        gather_rows(file, section, section.planes[first + p], kMaxBlockRows,
                    content.subspan(p * size, size));
    }
  }

  BlockShape shape() const { return {.planes = planes, .rows = kMaxBlockRows}; }
  Work each(std::function<void(size_t)> work) const {
    return [this, work = std::move(work)] {
      for (size_t b = 0; b < contents.size(); ++b) work(b);
      return contents.size() * shape().size_bytes();
    };
  }

  std::vector<PlaneShape> planes;
  std::vector<Bytes> contents;
};

void add_codec(const Blocks& blocks, const Kernels& kernels, Json& rows) {
  const BlockShape shape = blocks.shape();
  Bytes output(shape.size_bytes());
  const Limit copying{"memcpy", "GB/s", blocks.each([&](size_t b) {
                        std::ranges::copy(blocks.contents[b], output.begin());
                      })};
  rows.push_back(beside(copying, "hashing rows",
                        blocks.each([&](size_t b) { row_sums_of(shape, 1, blocks.contents[b]); })));
  BlockEncoder encoder(kernels);
  BlockDecoder decoder(kernels);
  for (const auto& [level, effort] :
       {std::pair(1, Effort::kFastest), {2, Effort::kQuick}, {7, Effort::kUsual}}) {
    std::vector<Bytes> coded(blocks.contents.size());
    rows.push_back(
        beside(copying, fmt::format("level {}, encoding", level), blocks.each([&](size_t b) {
          const ByteView bytes = encoder.encode(shape, blocks.contents[b], {}, effort);
          coded[b].assign(bytes.begin(), bytes.end());
        })));
    rows.push_back(beside(copying, fmt::format("level {}, decoding", level),
                          blocks.each([&](size_t b) { decoder.decode(shape, coded[b], output); })));
    if (output != blocks.contents.back()) throw std::runtime_error("a block did not come back");
  }
}

// A full segment at the default level, with the weights coming from memory.
Predictor made_up_predictor(PlaneShape shape, bool as_bytes) {
  constexpr uint32_t kDepthTiles = 60;
  Predictor predictor(60, {.frame = {.order = std::vector<uint16_t>(kTile)},
                           .means = std::vector<float>(shape.width()),
                           .sum_scales = std::vector<float>(shape.width())});
  uint32_t tiles = 0;
  for (PlanePredictor& plane : predictor) {
    while (plane.depths.size() < shape.width() / kTile) {
      plane.depths.push_back(std::min(tiles++, kDepthTiles));
    }
    if (as_bytes) plane.weight_totals.resize(shape.width());
    as_bytes ? plane.byte_weights.resize(plane.weight_count(), 1)
             : plane.weights.resize(plane.weight_count(), 1);
  }
  return predictor;
}

void add_profile_product(PlaneShape shape, const Kernels& kernels, const Limit& limit,
                         bool as_bytes, Json& rows) {
  const Predictor predictor = made_up_predictor(shape, as_bytes);
  LayerHistory history;
  PlaneValues plane;
  plane.reset(shape, kMaxBlockRows, kernels);
  AlignedVector<float> predictions(kMaxBlockRows * kTile);
  rows.push_back(
      beside(limit, fmt::format("a predictor's product of {}", as_bytes ? "bytes" : "words"), [&] {
        history.begin_segment(predictor, kMaxBlockRows, {}, kernels);
        size_t count = 0;
        for (size_t p = 0; p < predictor.size(); ++p) {
          count += history.next_plane(plane).weight_count() * kMaxBlockRows;
          for (size_t strip = 0; strip < history.frame().strips(); ++strip)
            history.predict(strip, predictions.data());
        }
        return count;
      }));
}

// One group of SmolLM2's basis after another, for all the rows of a block.
template <class Feature, class Weight, class Multiply>
Work basis_product(const Multiply& multiply) {
  static constexpr size_t kTiles = 72;
  static constexpr size_t kOutputs = 720;
  static constexpr size_t kStride = odd_stride<Feature>(kTiles * kTile);
  return [multiply, features = AlignedVector<Feature>((kRows + kGangRows) * kStride, 1),
          weights = AlignedVector<Weight>(kOutputs * kTiles * kTileWeights, 1)] {
    std::vector<const Feature*> rows;
    for (size_t at = 0; at < features.size(); at += kStride) rows.push_back(&features[at]);
    const TileMatrix matrix{.inputs = kTiles, .outputs = kOutputs};
    alignas(64) std::array<int32_t, kGangRows * kRowSums> sums{};
    for (size_t output = 0; output < kOutputs; output += kOutputsAtOnce) {
      const auto next = matrix.tiles_at(weights, 0, output + kOutputsAtOnce);
      for (size_t row = 0; row < kRows; row += kGangRows) {
        multiply(Product<Feature, Weight>{.rows = &rows[row],
                                          .tiles = kTiles,
                                          .outputs = kOutputsAtOnce,
                                          .weights = matrix.tiles_at(weights, 0, output),
                                          .upcoming = upcoming_part(next, kTiles, row / kGangRows)},
                 sums.data());
      }
    }
    return weights.size() * kRows;
  };
}

void add_basis_products(const Kernels& kernels, const Limit& words, const Limit& bytes,
                        Json& rows) {
  rows.push_back(beside(words, "a basis's product of words",
                        basis_product<int16_t, int16_t>(kernels.matrix.add_words)));
  const std::array<int32_t, kRowSums> zeros{};
  rows.push_back(
      beside(bytes, "a basis's product of bytes",
             basis_product<int8_t, uint8_t>([&](const ByteProduct& product, int32_t* sums) {
               kernels.matrix.multiply_bytes(product, zeros.data(), zeros.data(), sums);
             })));
}

void add_float_products(const Kernels& kernels, const Limit& limit, Json& rows) {
  constexpr size_t kHead = 64;
  constexpr size_t kDepth = 576;
  constexpr size_t kCalls = 200;
  const AlignedVector<float> inputs(kRows * kDepth, 1);
  const AlignedVector<float> shape(kHead * kHead, 1);
  AlignedVector<float> outputs(kRows * kHead);
  rows.push_back(beside(limit, "a basis's triangular shapes", [&] {
    for (size_t call = 0; call < kCalls; ++call) {
      kernels.matrix.multiply_head({.rows = inputs.data(),
                                    .stride = kDepth,
                                    .products = outputs.data(),
                                    .product_stride = kHead,
                                    .count = kRows,
                                    .matrix = shape.data(),
                                    .head = kHead});
    }
    return kCalls * kRows * kHead * (kHead + 1) / 2;
  }));
  const AlignedVector<uint16_t> panels(kCalls * kDepth * kPanel, 0x3c00);
  rows.push_back(beside(limit, "the forward pass's product", [&] {
    for (size_t call = 0; call < kCalls; ++call) {
      kernels.forward.multiply({.rows = inputs.data(),
                                .stride = kDepth,
                                .count = kRows,
                                .panel = &panels[call * kDepth * kPanel],
                                .depth = kDepth,
                                .sums = outputs.data(),
                                .sum_stride = kPanel});
    }
    return panels.size() * kRows;
  }));
}

Json measure(const Blocks& blocks) {
  constexpr const char* kUnit = "G multiply-adds/s";
  Json targets;
  const std::vector<PeakLoops> peaks = all_peak_loops();
  for (size_t t = 0; t < peaks.size(); ++t) {
    const Kernels& kernels = all_kernels()[t];
    if (t != 0 && !kernels.target.starts_with("AVX")) break;
    Json& rows = targets[kernels.target];
    add_codec(blocks, kernels, rows);
    const Limit words{"16-bit peak", kUnit, peaks[t].words};
    // VNNI multiplies twice as many bytes as words in an instruction. Without it, bytes take two
    // multiplying instructions, and so reach the same rate as words.
    const Limit bytes{"8-bit peak", kUnit,
                      [&] { return peaks[t].words() * (kernels.matrix.prefers_bytes ? 2 : 1); }};
    add_profile_product(blocks.planes.front(), kernels, words, false, rows);
    if (kernels.matrix.prefers_bytes)
      add_profile_product(blocks.planes.front(), kernels, bytes, true, rows);
    add_basis_products(kernels, words, bytes, rows);
    add_float_products(kernels, {"unfused float peak", kUnit, peaks[t].floats}, rows);
  }
  return targets;
}

}  // namespace
}  // namespace kvtrie

int main(int count, char** words) try {
  using namespace kvtrie;
  if (count != 2) throw std::runtime_error("usage: kvtrie_loops SLOT");
  std::cout << measure(Blocks(*local_file_system().open(words[1], Access::kRead))) << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
