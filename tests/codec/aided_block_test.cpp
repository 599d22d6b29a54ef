// Blocks that are coded against a profile's predictor, or against a base.

#include <algorithm>
#include <cmath>
#include <numbers>
#include <random>

#include "tests/codec/round_trip.h"
#include "tests/support/echoes.h"
#include "tests/support/slots.h"

namespace kvtrie::test {
namespace {

// Three planes, each nearly the first.
struct Echoes {
  Echoes(ElementType type, uint32_t width, uint32_t row_count)
      : planes(3, plane_of(type, width)), rows(row_count) {
    for (size_t p = 0; p < planes.size(); ++p) {
      Bytes plane = cache_like_rows(planes[p], rows, 1);
      disturb(type, plane, p);
      ByteWriter(content).bytes(plane);
    }
  }
  BlockShape shape() const { return {.planes = planes, .rows = rows}; }

  std::vector<PlaneShape> planes;
  uint32_t rows;
  Bytes content;
};

void add_odd_values(Bytes& content, PlaneShape plane) {
  std::mt19937_64 random(3);
  for (const uint16_t odd :
       {0x7c00, 0xfc00, 0x7e01, 0xffff, 0x7f80, 0xff80, 0x7f81, 0x8000, 0x0000, 0x0001, 0x83ff}) {
    store(odd, &content[random() % (content.size() / 2) * 2]);
    // A scale, where there is one.
    store(odd, &content[random() % (content.size() / plane.row_bytes) * plane.row_bytes]);
  }
}

TEST_CASE("the format's own sine and cosine are right all round the circle") {
  double worst = 0;
  for (uint64_t phase = 0; phase <= UINT32_MAX; phase += 1 << 18) {
    const Angle angle = angle_of(static_cast<uint32_t>(phase));
    const double radians = static_cast<double>(phase) * 0x1p-31 * std::numbers::pi;
    worst = std::max({worst, std::fabs(angle.cosine - std::cos(radians)),
                      std::fabs(angle.sine - std::sin(radians))});
  }
  CHECK(worst < 5e-7);
}

TEST_CASE("a predictor shrinks blocks of every type, in every frame and at any position") {
  for (const ElementType type : kCacheTypes) {
    for (const Turning turning : {Turning::kNone, Turning::kAdjacent, Turning::kHalves}) {
      for (const bool rotated : {false, true}) {
        INFO(traits(type).name << ", turning " << static_cast<int>(turning) << ", " << rotated);
        const Echoes block(type, 64, 101);
        const Predictor predictor = echo_predictor(3, 64, frame_of(32, turning));
        const Bytes coded =
            round_trip(block.shape(), block.content,
                       {.predictor = &predictor,
                        .origin = {.position = rotated ? 5 : UINT32_MAX - 50, .rotated = rotated}});
        CHECK(method_of(coded) == BlockMethod::kProfiled);
        CHECK(coded.size() < encode(block.shape(), block.content).size() * 95 / 100);
      }
    }
  }
}

TEST_CASE("profiled blocks of any number of rows, with any values, come back") {
  for (const ElementType type : kCacheTypes) {
    const uint32_t width = is_quantised(type) ? 96 : 48;
    const Predictor predictor =
        echo_predictor(3, width, frame_of(static_cast<uint16_t>(width), Turning::kHalves));
    for (const uint32_t rows : {1U, 2U, 3U, 4U, 5U, 7U, 13U, 512U}) {
      INFO(traits(type).name << " x " << rows);
      Echoes block(type, width, rows);
      if (rows == 512) add_odd_values(block.content, block.planes[0]);
      const Bytes coded =
          round_trip(block.shape(), block.content,
                     {.predictor = &predictor, .origin = {.position = 9, .rotated = true}});
      if (rows == 512) CHECK(method_of(coded) == BlockMethod::kProfiled);
    }
  }
}

TEST_CASE("a wrong predictor costs nothing, and a later block still gains from it") {
  const Echoes echoes(ElementType::kF16, 64, 100);
  Predictor predictor = echo_predictor(3, 64, frame_of(16, Turning::kNone));
  std::ranges::fill(predictor[0].means, 1e9F);
  std::ranges::fill(predictor[0].levels, 120);
  const BlockShape shape{.planes = {echoes.planes.data(), 1}, .rows = echoes.rows};
  LayerHistory encoding;
  LayerHistory decoding;
  for (LayerHistory* const history : {&encoding, &decoding})
    history->begin_segment(predictor, shape.rows, {}, default_kernels());
  BlockEncoder encoder;
  for (size_t p = 0; p < 3; ++p) {
    const ByteView content =
        ByteView(echoes.content).subspan(p * shape.size_bytes(), shape.size_bytes());
    const ByteView coded = encoder.encode(shape, content, {.history = &encoding});
    const size_t alone = encode(shape, content).size();
    CHECK((p < 2 ? coded.size() <= alone : coded.size() < alone / 2));
    Bytes decoded(content.size());
    BlockDecoder().decode(shape, coded, decoded, {.history = &decoding});
    CHECK(std::ranges::equal(decoded, content));
  }
}

TEST_CASE("a near-copy of every type is small, and comes back with any values") {
  for (const ElementType type : kCacheTypes) {
    INFO(traits(type).name);
    Echoes base(type, 96, 200);
    add_odd_values(base.content, base.planes[0]);
    Bytes content = base.content;
    disturb(type, ByteSpan(content).subspan(size_t{20} * base.planes[0].row_bytes), 7);
    const Against against{.base = base.content};
    const Bytes coded = round_trip(base.shape(), content, against);
    CHECK(method_of(coded) == BlockMethod::kNearCopy);
    CHECK(coded.size() < encode(base.shape(), content).size() * 4 / 10);
    std::ranges::reverse(content);
    CHECK(round_trip(base.shape(), content, against).size() <=
          encode(base.shape(), content).size());
  }
}

TEST_CASE("a block is refused without its aid, or cut short") {
  const Echoes block(ElementType::kBf16, 32, 40);
  const Predictor predictor = echo_predictor(3, 32, frame_of(16, Turning::kAdjacent));
  for (const Against& against :
       {Against{.predictor = &predictor}, Against{.base = block.content}}) {
    const Bytes coded = encode(block.shape(), block.content, against);
    CHECK(error_of([&] { decode(block.shape(), coded); }) == ErrorKind::kCorrupt);
    for (size_t size = 0; size < coded.size(); ++size) {
      REQUIRE(error_of([&] { decode(block.shape(), ByteView(coded).first(size), against); }) ==
              ErrorKind::kCorrupt);
    }
  }
}

TEST_CASE("a stored predictor comes back, and one that breaks a rule is refused") {
  Predictor good = echo_predictor(2, 32, frame_of(32, Turning::kHalves));
  std::ranges::copy(std::array<int16_t, 6>{-32768, 32767, -129, -128, 127, 128},
                    good[1].weights.begin());
  const std::array<uint32_t, 2> widths{32, 32};
  CHECK((read_predictor(stored_form(good), widths) == good));
  const std::vector<std::function<void(Predictor&)>> faults{
      [](Predictor& p) { p[0].frame.order[3] = 0; },
      [](Predictor& p) { p[0].frame.order[3] = 32; },
      [](Predictor& p) { p[0].frame.hadamard = 0; },
      [](Predictor& p) { p[0].frame.hadamard = 64; },
      [](Predictor& p) { p[0].frame = frame_of(64, Turning::kNone); },
      [](Predictor& p) { p[1].means[0] = NAN; },
      [](Predictor& p) { p[1].sum_scales[0] = 0x1p31F; },
      [](Predictor& p) { p[1].depths = {3, 1}; },
      [](Predictor& p) { p[1].weights.pop_back(); },
      [](Predictor& p) { p.pop_back(); },
      [](Predictor& p) { p.push_back(p[1]); }};
  for (size_t i = 0; i < faults.size(); ++i) {
    INFO("fault " << i);
    Predictor bad = good;
    faults[i](bad);
    CHECK(error_of([&] { read_predictor(stored_form(bad), widths); }) == ErrorKind::kCorrupt);
  }
}

}  // namespace
}  // namespace kvtrie::test
