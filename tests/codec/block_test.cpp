#include <cfenv>
#include <numeric>
#include <random>

#include "codec/entropy/frequency_table.h"
#include "format/hash/digest.h"
#include "tests/codec/round_trip.h"
#include "tests/support/echoes.h"
#include "tests/support/slots.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace kvtrie::test {
namespace {

bool is_predicted(const Bytes& coded) { return method_of(coded) == BlockMethod::kPredicted; }

TEST_CASE("every slot of every table belongs to the symbol that claims it") {
  const FrequencyTables& tables = frequency_tables();
  for (size_t table = 0; table < kTableCount; ++table) {
    size_t wrong = 0;
    for (int32_t slot = 0; slot < static_cast<int32_t>(kSlotCount); ++slot) {
      const int32_t entry = tables.by_slot[(table << kSlotBits) + slot];
      const int32_t claim = tables.by_symbol[(table << kSymbolBits) + ((entry >> 24) - kEscape)];
      const int32_t offset = entry >> 12 & 0xfff;
      if ((claim >> 12) + offset != slot || (claim & 0xfff) != (entry & 0xfff) ||
          offset >= (claim & 0xfff))
        ++wrong;
    }
    CHECK(wrong == 0);
  }
}

TEST_CASE("the fastest coding gives back every pattern, and pairs only f16") {
  std::vector<uint16_t> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), 0);
  const Bytes content(bytes_of(patterns).begin(), bytes_of(patterns).end());
  const std::vector f16(2, plane_of(ElementType::kF16, 64));
  const std::vector bf16(2, plane_of(ElementType::kBf16, 64));
  const Against fastest{.effort = Effort::kFastest};
  const Bytes paired = round_trip({.planes = f16, .rows = 512}, content, fastest);
  CHECK(method_of(paired) == BlockMethod::kPaired);
  CHECK(method_of(round_trip({.planes = bf16, .rows = 512}, content, fastest)) ==
        BlockMethod::kPlain);
  CHECK_THROWS_AS(decode({.planes = bf16, .rows = 512}, paired), Error);

  const Bytes usual = cache_like_rows(f16[0], 333, 1);
  CHECK(round_trip({.planes = std::span(f16).first(1), .rows = 333}, usual, fastest).size() <
        usual.size() * 9 / 10);
}

TEST_CASE("the range coder takes every pattern under any forecast, alike on every target") {
  std::mt19937_64 random(1);
  for (const Precision precision :
       {Precision::kF16, Precision::kBf16, Precision::kE4m3, Precision::kE5m2}) {
    const auto value_of = [&](uint16_t pattern) {
      if (precision == Precision::kF16) return widen(Half::kF16, pattern);
      if (precision == Precision::kBf16) return widen(Half::kBf16, pattern);
      return Fp8Format(precision).value(Fp8Format::byte_of(pattern));
    };
    for (const int32_t level : {-352, -100, -60, -20, 0, 40, 127}) {
      std::vector<uint16_t> patterns(1 << 16);
      std::iota(patterns.begin(), patterns.end(), 0);
      std::vector<float> predictions;
      std::vector<int32_t> levels;
      for (const uint16_t pattern : patterns) {
        const uint64_t bits = random();
        const float near = value_of(static_cast<uint16_t>(pattern + bits % 9 - 4));
        predictions.push_back(bits >> 62 == 0
                                  ? std::bit_cast<float>(static_cast<uint32_t>(bits >> 8))
                              : bits >> 62 == 1 ? 0
                                                : near);
        levels.push_back(level - static_cast<int32_t>(bits >> 50 & 7));
      }
      const RowForecast row{.precision = precision,
                            .width = patterns.size(),
                            .predictions = predictions.data(),
                            .levels = levels.data(),
                            .row_level = 3};
      std::vector<uint16_t> first_words;
      for (const Kernels& kernels : all_kernels()) {
        INFO(kernels.target << ", level " << level);
        std::vector<uint16_t> words(2 * patterns.size() + kLanes);
        RangeEncoder encoder{.states = {}, .next_word = words.data()};
        encoder.states.fill(kLowestState);
        kernels.range.encode_row(row, bytes_of(patterns).data(), encoder);
        RangeDecoder decoder{.states = encoder.states,
                             .words = bytes_of(words).data(),
                             .words_left = encoder.next_word - words.data()};
        std::vector<uint16_t> decoded(patterns.size());
        kernels.range.decode_row(row, decoder, writable_bytes_of(decoded).data());
        REQUIRE((decoded == patterns));
        REQUIRE(decoder.words_left == 0);
        words.resize(static_cast<size_t>(encoder.next_word - words.data()));
        if (first_words.empty()) first_words = words;
        REQUIRE((words == first_words));
      }
    }
  }
}

TEST_CASE("blocks of every type and of widths around the lanes come back") {
  for (const ElementType type : kCacheTypes) {
    for (const uint32_t width : {8U, 16U, 32U, 48U, 64U, 80U, 96U, 100U, 128U, 160U}) {
      if (is_quantised(type) && width % kGroupValues != 0) continue;
      for (const uint32_t rows : {1U, 2U, 3U, 9U, 70U}) {
        INFO(traits(type).name << " " << width << " x " << rows);
        const std::array planes{plane_of(type, width), plane_of(ElementType::kI32, 1),
                                plane_of(ElementType::kF16, 32)};
        Bytes content;
        for (const PlaneShape plane : planes)
          ByteWriter(content).bytes(cache_like_rows(plane, rows, width));
        const Bytes coded = round_trip({.planes = planes, .rows = rows}, content);
        CHECK(coded.size() <= content.size() + 24);
      }
    }
  }
}

TEST_CASE("NaN, infinities, subnormals, -0 and outliers come back from a predicted block") {
  for (const ElementType type : kCacheTypes) {
    INFO(traits(type).name);
    const PlaneShape plane = plane_of(type, 128);
    Bytes content = cache_like_rows(plane, 300, 2);
    std::mt19937_64 random(3);
    for (const uint16_t odd : {0x7c00, 0xfc00, 0x7e01, 0xffff, 0x7f80, 0xff80, 0x7f81, 0x8000,
                               0x0000, 0x0001, 0x83ff, 0x7bff, 0x7f7f}) {
      if (odd == 0x7bff && is_quantised(type))
        continue;  // as a scale it rightly makes prediction lose
      for (int i = 0; i < 4; ++i) store(odd, &content[random() % (content.size() / 2) * 2]);
      store(odd, &content[random() % 300 * plane.row_bytes]);  // a scale, where there is one
    }
    std::fill_n(&content[size_t{7} * plane.row_bytes], 4 * plane.row_bytes, 0);
    CHECK(is_predicted(round_trip({.planes = {&plane, 1}, .rows = 300}, content)));
  }
}

TEST_CASE("all 65,536 patterns and plain noise come back, and hardly grow") {
  std::vector<uint16_t> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), 0);
  for (const ElementType type : {ElementType::kF16, ElementType::kBf16}) {
    const PlaneShape plane = plane_of(type, 128);
    for (const Bytes& content : {Bytes(bytes_of(patterns).begin(), bytes_of(patterns).end()),
                                 random_bytes(1 << 17, 4), Bytes(1 << 17)}) {
      CHECK(round_trip({.planes = {&plane, 1}, .rows = 512}, content).size() <=
            content.size() + 24);
    }
  }
}

TEST_CASE("a row that repeats an earlier one costs almost nothing") {
  const PlaneShape plane = plane_of(ElementType::kF16, 256);
  const Bytes once = cache_like_rows(plane, 100, 5);
  Bytes twice = once;
  ByteWriter(twice).bytes(once);
  CHECK(round_trip({.planes = {&plane, 1}, .rows = 200}, twice).size() <
        encode({.planes = {&plane, 1}, .rows = 100}, once).size() + 300);
}

TEST_CASE("the caller's rounding mode and flushing of subnormals change nothing") {
  const PlaneShape plane = plane_of(ElementType::kBf16, 64);
  const BlockShape shape{.planes = {&plane, 1}, .rows = 200};
  Bytes content = cache_like_rows(plane, 200, 6);
  for (size_t row = 0; row < 200; ++row)
    store(static_cast<uint16_t>(row % 2 * 0x8000 + row % 100), &content[row * plane.row_bytes]);
  const Bytes coded = encode(shape, content);
  std::fesetround(FE_UPWARD);
#ifdef __x86_64__
  _mm_setcsr(_mm_getcsr() | 0x8040);
#endif
  const Bytes again = round_trip(shape, content);
  const int mode_after = std::fegetround();
  std::fesetenv(FE_DFL_ENV);
  CHECK((again == coded));
  CHECK(mode_after == FE_UPWARD);
}

TEST_CASE("a cut or lengthened block is refused") {
  const PlaneShape plane = plane_of(ElementType::kBf16, 64);
  const BlockShape shape{.planes = {&plane, 1}, .rows = 60};
  Bytes coded = encode(shape, cache_like_rows(plane, 60, 7));
  REQUIRE(is_predicted(coded));
  for (size_t size = 0; size < coded.size(); ++size) {
    REQUIRE(error_of([&] { decode(shape, ByteView(coded).first(size)); }) == ErrorKind::kCorrupt);
  }
  coded.insert(coded.end(), 2, 1);
  CHECK(error_of([&] { decode(shape, coded); }) == ErrorKind::kCorrupt);
}

// A change here is a change of ratio or of format, and must be meant.
TEST_CASE("sizes are pinned") {
  std::string sizes;
  for (const ElementType type : kCacheTypes) {
    const PlaneShape plane = plane_of(type, 192);
    sizes += fmt::format(
        "{} ", encode({.planes = {&plane, 1}, .rows = 512}, cache_like_rows(plane, 512, 8)).size());
  }
  CHECK(sizes == "303347 143613 106727 88071 39459 43462 51352 55271 39459 ");
  CHECK(checksum_of(bytes_of(frequency_tables().by_slot)) == 0x92c19b3a01620bcfU);
}

}  // namespace
}  // namespace kvtrie::test
