// These tests hold blocks of FP8 planes to what the other types' tests ask.

#include <cmath>
#include <numeric>
#include <random>

#include "tests/codec/round_trip.h"
#include "tests/support/echoes.h"
#include "tests/support/slots.h"

namespace kvtrie::test {
namespace {

// Returns rows that look like a cache's, among which is each of the 256 bytes.
Bytes rows_with_every_byte(PlaneShape plane, size_t rows) {
  Bytes content = cache_like_rows(plane, rows, 1);
  for (size_t byte = 0; byte < 256; ++byte)
    content[byte * (content.size() / 256)] = static_cast<uint8_t>(byte);
  return content;
}

TEST_CASE("FP8 bytes have the values that OCP's specification lists") {
  const Fp8Format e4m3(Precision::kE4m3);
  CHECK(e4m3.value(0x01) == 0x1p-9F);
  CHECK(e4m3.value(0x08) == 0x1p-6F);
  CHECK(e4m3.value(0x7c) == 384);
  CHECK(e4m3.value(0xfe) == -448);
  CHECK(std::isnan(e4m3.value(0x7f)));
  CHECK(e4m3.tamed_value(0xff) == 0);
  const Fp8Format e5m2(Precision::kE5m2);
  for (uint16_t byte = 0; byte < 256; ++byte) {
    const float half = widen(Half::kF16, static_cast<uint16_t>(byte << 8));
    const float value = e5m2.value(static_cast<uint8_t>(byte));
    CHECK((std::isnan(half) ? std::isnan(value) : value == half));
    CHECK(e5m2.tamed_value(static_cast<uint8_t>(byte)) == (std::isfinite(half) ? half : 0));
  }
}

TEST_CASE("every FP8 byte comes back under forecasts of any width, alike on every target") {
  std::mt19937_64 random(1);
  for (const ElementType type : kFp8Types) {
    const Fp8Format format(precision_of(type));
    std::vector<uint16_t> patterns;
    std::vector<float> predictions;
    std::vector<int32_t> levels;
    for (uint32_t i = 0; i < 1 << 16; ++i) {
      patterns.push_back(Fp8Format::pattern_of(static_cast<uint8_t>(i)));
      predictions.push_back(
          i / 256 % 2 == 0 ? 0 : format.tamed_value(static_cast<uint8_t>(i + random() % 9 - 4)));
      levels.push_back(static_cast<int32_t>(i / 512 * 3 / 2) - 80);
    }
    const RowForecast row{.precision = precision_of(type),
                          .width = patterns.size(),
                          .predictions = predictions.data(),
                          .levels = levels.data(),
                          .row_level = 0};
    std::vector<uint16_t> words(2 * patterns.size() + kLanes);
    RangeEncoder encoder{.states = {}, .next_word = words.data()};
    encoder.states.fill(kLowestState);
    all_kernels().back().range.encode_row(row, bytes_of(patterns).data(), encoder);
    for (const Kernels& kernels : all_kernels()) {
      INFO(kernels.target << ", " << traits(type).name);
      RangeDecoder decoder{.states = encoder.states,
                           .words = bytes_of(words).data(),
                           .words_left = encoder.next_word - words.data()};
      std::vector<uint16_t> decoded(patterns.size());
      kernels.range.decode_row(row, decoder, writable_bytes_of(decoded).data());
      CHECK((decoded == patterns));
    }
  }
}

TEST_CASE("FP8 blocks of widths around the lanes come back, and do not grow") {
  for (const ElementType type : kFp8Types) {
    for (const uint32_t width : {8U, 16U, 48U, 64U, 80U, 100U, 160U}) {
      for (const uint32_t rows : {1U, 2U, 9U, 70U}) {
        INFO(traits(type).name << " " << width << " x " << rows);
        const PlaneShape plane = plane_of(type, width);
        const Bytes content = cache_like_rows(plane, rows, width);
        CHECK(round_trip({.planes = {&plane, 1}, .rows = rows}, content).size() <=
              content.size() + 24);
      }
    }
  }
}

TEST_CASE("FP8 rows are predicted, with NaNs among them, to less than their plain size") {
  for (const ElementType type : kFp8Types) {
    INFO(traits(type).name);
    const PlaneShape plane = plane_of(type, 192);
    const BlockShape shape{.planes = {&plane, 1}, .rows = 512};
    const Bytes content = rows_with_every_byte(plane, shape.rows);
    CHECK(round_trip(shape, content).size() < content.size());
    const Bytes usual = cache_like_rows(plane, shape.rows, 8);
    const Bytes coded = round_trip(shape, usual);
    CHECK(method_of(coded) == BlockMethod::kPredicted);
    CHECK(coded.size() < encode(shape, usual, {.effort = Effort::kFastest}).size() * 85 / 100);
  }
}

TEST_CASE("FP8 rows gain from a base and from a profile") {
  for (const ElementType type : kFp8Types) {
    INFO(traits(type).name);
    const std::vector planes(2, plane_of(type, 64));
    const BlockShape shape{.planes = planes, .rows = 400};
    Bytes base = rows_with_every_byte(planes[0], shape.rows);
    ByteWriter(base).bytes(Bytes(base));
    Bytes content = base;
    disturb(type, content, 1);
    const size_t alone = encode(shape, content).size();

    const Bytes near = round_trip(shape, content, {.base = base});
    CHECK(method_of(near) == BlockMethod::kNearCopy);
    CHECK(near.size() < alone * 6 / 10);

    const Predictor predictor = echo_predictor(2, 64, frame_of(32, Turning::kHalves));
    const Bytes profiled = round_trip(shape, content, {.predictor = &predictor});
    CHECK(method_of(profiled) == BlockMethod::kProfiled);
    CHECK(profiled.size() < alone * 95 / 100);
  }
}

}  // namespace
}  // namespace kvtrie::test
