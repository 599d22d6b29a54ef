#include "tools/formats/cache_format.h"

#include <fstream>
#include <iterator>
#include <random>

#include "tests/fuzz/targets.h"
#include "tests/support/checks.h"
#include "tests/support/slots.h"
#include "tests/support/test_archive.h"
#include "tools/formats/llama/llama_restore.h"

namespace kvtrie::test {
namespace {

Bytes real_state(const std::string& name) {
  std::ifstream file(KVTRIE_TEST_DIR "/states/" + name, std::ios::binary);
  REQUIRE(file.is_open());
  return {std::istreambuf_iterator<char>(file), {}};
}

Import import_bytes(ByteView file) { return import_file(MemorySource(file)); }

uint64_t undescribed_bytes(const CacheLayout& layout) {
  uint64_t total = 0;
  for (const Extent gap : gaps_of(layout)) total += gap.size_bytes;
  return total;
}

TEST_CASE("every real file is parsed down to its headers, and comes back") {
  std::ifstream table(KVTRIE_TEST_DIR "/states/tokens.tsv");
  table.ignore(100, '\n');
  TestArchive archive;
  size_t files = 0;
  uint32_t tokens = 0;
  for (std::string name; table >> name >> tokens; ++files) {
    INFO(name);
    const Bytes file = real_state(name);
    const Import import = import_bytes(file);
    CHECK(import.warning.empty());
    CHECK(import.info.format == (name.ends_with(".slot") ? "ggsq" : "ggsn"));
    CHECK(undescribed_bytes(import.layout) < 1200);
    PackResult result;
    archive.pack(name, file, &result);
    CHECK(result.info.tokens == tokens);
    CHECK((archive.unpack(name) == file));
  }
  CHECK(files == 25);
}

TEST_CASE("any mix of versions, types and sections is parsed") {
  std::mt19937_64 random(1);
  const auto coin = [&] { return random() % 2 == 0; };
  for (int trial = 0; trial < 1500; ++trial) {
    INFO("trial " << trial);
    Slot slot{.tokens = random_tokens(random() % 6, random()),
              .version = static_cast<uint32_t>(2 + random() % 3),
              .layers = static_cast<uint32_t>(1 + random() % 3),
              .width = 32,
              .type = static_cast<ElementType>(2 + random() % 10),
              .has_values = random() % 4 != 0,
              .mrope = coin(),
              .packed_tokens = coin(),
              .streams = coin() ? 1U : 3U,
              .sequence = static_cast<uint32_t>(random() % 3),
              .rotate_cells = coin() ? 0U : 2U,
              .window = coin() ? 0U : 3U,
              .state_values = coin() ? 0U : 8U};
    slot.transposed = !is_quantised(slot.type) && coin();
    if (!slot.tokens.empty() && slot.window + slot.state_values != 0 && coin())
      slot.checkpoints = {1};
    const Import import = import_bytes(slot.bytes());
    REQUIRE(import.warning.empty());
    const size_t bodies = slot.tokens.empty() ? 0 : 1 + slot.checkpoints.size();
    REQUIRE(import.layout.sections.size() ==
            1 + std::min<size_t>(bodies, 1) + (slot.window != 0 ? bodies : 0));
    REQUIRE(import.layout.arrays.size() == (slot.state_values != 0 ? 2 * bodies : 0));
  }
}

TEST_CASE("an untyped recurrent record, an indexer section and media are parsed") {
  const Slot plain{.tokens = random_tokens(4, 2), .version = 3, .layers = 1, .width = 16};
  const Bytes start = plain.bytes();
  Bytes file;
  ByteWriter out(file);
  out.bytes(bytes_of(std::array{kLlamaSequenceMagic, 3U, 11U, ~0U, 1U, 4U, 5U, ~0U, ~0U, 6U, 1U, 1U,
                                3U, 0x636261U}));
  const ByteView attention = ByteView(start).subspan(12 + 16);
  out.bytes(attention);
  out.bytes(
      bytes_of(std::array{1U, 3U, 0U, 0U, 2U, 0U, 4U, 0U, 7U}));  // one cell, two layers, and an R
  out.bytes(bytes_of(std::array{64U, 0U}));
  out.bytes(random_bytes(64, 3));
  out.bytes(bytes_of(std::array{0U, 0U, 0U}));  // an S of no bytes
  out.bytes(attention);
  const Import import = import_bytes(file);
  CHECK(import.warning.empty());
  CHECK(import.llama.value_or(LlamaState()).media == 1);
  CHECK(import.layout.sections.size() == 3);
  CHECK(import.layout.arrays.size() == 2);
}

TEST_CASE("a cache cut at any length is opaque with a warning, unless a whole smaller one is left",
          "[stress]") {
  for (const char* const name :
       {"b9222-llama.slot", "b5649-llama.slot", "b7880-llama.session", "b9222-deepseek2.slot",
        "b9222-mamba.slot", "v0.9-gemma3-checkpoints.slot", "v0.9-qwen35-checkpoints.slot",
        "v0.9-llama-draft.slot"}) {
    const Bytes file = real_state(name);
    size_t parsed = 0;
    for (size_t size = 4; size < file.size();
         size += size < 1500 || size + 100 > file.size() ? 1 : sweep(211, 1)) {
      const Import import = import_bytes(ByteView(file).first(size));
      if (import.llama) ++parsed;
      if (!import.llama && !import.info.cut_short)
        FAIL(name << " cut to " << size << " " << import.warning);
      if (import.llama && !import.warning.empty())
        FAIL(name << " cut to " << size << " " << import.warning);
    }
    INFO(name);
    CHECK(parsed <= 5);  // at the ends of K, of a section or of a pair of states
  }
}

TEST_CASE("a cut just after a recurrent section's header is not taken for a tail") {
  const Bytes file = real_state("v0.9-qwen35-checkpoints.slot");
  CHECK(import_bytes(ByteView(file).first(29916)).info.cut_short);
}

TEST_CASE("unknown versions and types are opaque, and an unknown tail is kept") {
  const Bytes sound = real_state("b9222-llama.slot");
  Bytes file = sound;
  file[4] = 5;
  CHECK(import_bytes(file).warning.find("version, 5,") != std::string::npos);
  file = sound;
  file[12 + 4 * 73 + 8 + 12 * 73 + 8] = 41;
  CHECK(import_bytes(file).warning.find("element type 41") != std::string::npos);
  file = sound;
  ByteWriter(file).bytes(bytes_of(std::string_view("SNEW and whatever follows")));
  CHECK(import_bytes(file).llama.value_or(LlamaState()).tail_bytes == 25);
  TestArchive archive;
  archive.pack("tail", file);
  CHECK((archive.unpack("tail") == file));
}

// The state that an engine which writes files like `target` gets for the first tokens of `source`.
Bytes converted(const Slot& source, const Slot& target, uint32_t tokens, uint32_t window = 0) {
  TestArchive archive;
  archive.pack("a", source.bytes());
  Archive reading(TestArchive::kPath, archive.files);
  Runtime runtime;
  SessionReader reader(reading, runtime);
  const StoredState stored =
      StoredState::read(reader, reading.read_session(reading.require_session("a")));
  if (stored.restorable(tokens, window) == 0) return {};
  const EngineDialect engine{.body = import_bytes(target.bytes()).llama.value_or(LlamaState()).body,
                             .window = window,
                             .window_cells = 100};
  Scratch<uint8_t> buffer;
  const ByteView state = write_engine_state(reader, stored, tokens, engine, buffer);
  return {state.begin(), state.end()};
}

Bytes body_of(const Slot& slot) {
  const Bytes file = slot.bytes();
  return {file.data() + 12 + 4 * slot.tokens.size(), file.data() + file.size()};
}

TEST_CASE("a state is rewritten as the engine's own build would have saved it") {
  const Slot source{.tokens = random_tokens(600, 4),
                    .version = 4,
                    .transposed = true,
                    .packed_tokens = true,
                    .streams = 4,
                    .sequence = 2,
                    .rotate_cells = 77};
  for (const uint32_t version : {2U, 3U, 4U}) {
    for (const uint32_t tokens : {1U, 512U, 599U}) {
      const Slot target{.tokens = random_tokens(tokens, 4),
                        .version = version,
                        .transposed = version == 3,
                        .mrope = true,
                        .streams = version};
      CHECK((converted(source, target, tokens) == body_of(target)));
    }
  }
  // A whole state keeps its order of cells.
  const Slot target{.tokens = source.tokens, .rotate_cells = 77};
  CHECK((converted(source, target, 600) == body_of(target)));
}

TEST_CASE("the layout of a stored session is read through its long gaps") {
  Bytes file = Slot{.tokens = random_tokens(5, 1)}.bytes();
  ByteWriter out(file);
  out.bytes(bytes_of(std::array{kDraftTrailer, 1U}));
  for (const uint64_t size : {3000000U, 10U}) {
    out.u64(size);
    out.bytes(random_bytes(size, 2));
  }
  TestArchive archive;
  archive.pack("a", file);
  Archive reading(TestArchive::kPath, archive.files);
  Runtime runtime;
  SessionReader reader(reading, runtime);
  CHECK(StoredState::read(reader, reading.read_session(reading.require_session("a")))
            .state.has_draft);
}

TEST_CASE("no state is rewound to cells that are gone") {
  const Slot ring{.tokens = random_tokens(20, 5), .window = 8};
  CHECK_FALSE(converted(ring, ring, 20, 6).empty());
  CHECK_FALSE(converted(ring, ring, 17, 6).empty());  // needs positions 12 to 16
  CHECK(converted(ring, ring, 16, 6).empty());
  const Slot hybrid{.tokens = random_tokens(20, 5), .state_values = 8};
  CHECK((converted(hybrid, hybrid, 20) == body_of(hybrid)));
  CHECK(converted(hybrid, hybrid, 19).empty());
}

TEST_CASE("a state of another shape is refused") {
  const Slot source{.tokens = random_tokens(5, 6)};
  const auto refusal = [&](Slot target) {
    target.tokens = source.tokens;
    return error_of([&] { converted(source, target, 5); });
  };
  CHECK(refusal({.layers = 3}) == ErrorKind::kModelMismatch);
  CHECK(refusal({.width = 32}) == ErrorKind::kModelMismatch);
  CHECK(refusal({.type = ElementType::kBf16}) == ErrorKind::kModelMismatch);
  CHECK(refusal({.window = 4}) == ErrorKind::kModelMismatch);
  CHECK(refusal({.has_values = false}) == ErrorKind::kUnsupported);
}

// The fuzzers' own checks abort, so this keeps their targets alive between fuzzing runs.
TEST_CASE("the fuzz targets survive changed seeds") {
  std::mt19937_64 random(7);
  for (const FuzzTarget& target : fuzz_targets()) {
    for (Bytes seed : target.seeds()) {
      for (int change = 0; change < 20; ++change) {
        CHECK_NOTHROW(target.run(seed));
        seed[random() % seed.size()] ^= static_cast<uint8_t>(1 << random() % 8);
      }
    }
  }
}

}  // namespace
}  // namespace kvtrie::test
