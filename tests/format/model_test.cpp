#include <catch2/generators/catch_generators.hpp>
#include <map>
#include <random>

#include "format/codecs/model/model_rows.h"
#include "format/compact/recoding.h"
#include "tests/support/checks.h"
#include "tests/support/models.h"
#include "tests/support/slots.h"
#include "tests/support/test_archive.h"

namespace kvtrie::test {
namespace {

constexpr CodingOptions kModel{.codec = Codec::kModel, .level = 9};

Slot slot_of(std::vector<Token> tokens) { return {.tokens = std::move(tokens), .layers = 3}; }

std::vector<Token> branch(std::vector<Token> tokens, size_t kept, size_t count, uint64_t seed) {
  tokens.resize(kept);
  std::ranges::copy(made_up_text(count, seed), std::back_inserter(tokens));
  return tokens;
}

Session session_of(TestArchive& archive, const std::string& name) {
  Archive stored(TestArchive::kPath, archive.files);
  return stored.read_session(stored.require_session(name));
}

std::vector<Token> tokens_of(TestArchive& archive, const std::string& name) {
  Archive stored(TestArchive::kPath, archive.files);
  Runtime runtime = archive.make_runtime();
  return SessionReader(stored, runtime).read_tokens(session_of(archive, name));
}

size_t with_strangers(TestArchive& archive) {
  Archive stored(TestArchive::kPath, archive.files);
  return sessions_with_unused_rows(stored, stored.sessions()).size();
}

TEST_CASE("a modelled cache is small, and comes back on the scalar target with one thread") {
  Slot slot = slot_of(made_up_text(530, 1));
  slot.type = GENERATE(ElementType::kF16, ElementType::kBf16, ElementType::kF32, ElementType::kQ8);
  slot.transposed = slot.type == ElementType::kBf16;
  slot.rotate_cells = slot.type == ElementType::kF32 ? 7 : 0;
  const Bytes file = slot.modelled_bytes();
  TestArchive archive{.threads = 2, .options = kModel, .model = 1};
  CHECK(archive.pack("a", file) < file.size() / 12);
  archive.threads = 1;
  archive.kernels = &all_kernels().back();
  CHECK((archive.unpack("a") == file));
}

TEST_CASE("each level of the model codec runs more layers, with a profile or without") {
  const Slot slot = slot_of(made_up_text(100, 1));
  const ProfileFile profile = echo_profile(slot);
  const Bytes file = slot.modelled_bytes();
  const ProfileFile* const used = GENERATE(false, true) ? &profile : nullptr;
  uint64_t last = UINT64_MAX;
  for (const int level : {3, 6, 8}) {
    TestArchive archive{.options = {.codec = Codec::kModel, .level = level, .profile = used},
                        .model = 1};
    PackResult result;
    const uint64_t size = archive.pack("a", file, &result) - result.profile_bytes;
    CHECK(size < std::exchange(last, size) - file.size() / 6);
    CHECK((result.profile_bytes != 0) == (used != nullptr && level != 8));
    archive.compact();
    CHECK((archive.unpack("a") == file));
  }
  for (size_t all = 1; all < 100; ++all) {
    for (int level = 1; level <= 9; ++level) {
      const uint32_t layers = layers_at_level(all, level);
      REQUIRE(layers_at_level(all, level_for_layers(all, layers)) == layers);
    }
  }
}

TEST_CASE("rows that the model did not make come back too") {
  TestArchive archive{.options = kModel, .model = 1};
  const Bytes file = slot_of(made_up_text(40, 1)).bytes();
  archive.pack("a", file);
  CHECK(session_of(archive, "a").info.codec == Codec::kModel);
  CHECK((archive.unpack("a") == file));
  for (const Slot& unfit : {slot_of(random_tokens(40, 1)), Slot{.tokens = made_up_text(40, 1)}}) {
    archive.pack("b", unfit.bytes());
    CHECK(session_of(archive, "b").info.codec == Codec::kExact);
  }
}

TEST_CASE("a modelled session needs its model, and an exact one never does") {
  const std::vector<Token> tokens = made_up_text(90, 1);
  const Bytes file = slot_of(tokens).modelled_bytes();
  TestArchive archive{.options = kModel, .model = 1};
  archive.pack("modelled", file);
  PackResult result;
  archive.pack("branch", slot_of(branch(tokens, 37, 9, 2)).modelled_bytes(), &result);
  CHECK(result.shared_tokens == 37);
  archive.options = {};
  archive.pack("exact", file, &result);
  CHECK(result.shared_tokens == 0);
  for (const uint64_t model : {0U, 2U}) {
    archive.model = model;
    archive.compact();
    CHECK((archive.unpack("exact") == file));
    CHECK(error_of([&] { archive.unpack("modelled"); }) == ErrorKind::kModelMismatch);
  }
  archive.model = 1;
  CHECK((archive.unpack("modelled") == file));

  Session forged = session_of(archive, "modelled");
  forged.info.codec = Codec::kExact;
  archive.change([&](ArchiveWriter& writer, SessionWriter&) { writer.put_session(forged); });
  CHECK(archive.damaged() == std::set<std::string>{"modelled"});
}

// The first two layers' rows are the same in both, so their blocks would have one id.
TEST_CASE("equal rows after unequal ones are coded apart") {
  const std::vector<Token> tokens = made_up_text(513, 1);
  Slot slot = slot_of(tokens);
  const Bytes first = slot.modelled_bytes();
  Bytes second = first;
  for (size_t at = second.size() - 513 * 128 * 4; at < second.size() - 513 * 128 * 4 + 9000;
       at += 2)
    second[at] ^= 0x40;
  TestArchive archive{.options = kModel, .model = 1};
  archive.pack("a", first);
  archive.pack("b", second);
  CHECK((archive.unpack("a") == first));
  CHECK((archive.unpack("b") == second));
}

TEST_CASE("only the model cuts a removed session's rows from a modelled segment") {
  const std::vector<Token> tokens = made_up_text(200, 1);
  const Bytes kept = slot_of(branch(tokens, 20, 5, 2)).modelled_bytes();
  TestArchive archive{.options = {.codec = Codec::kModel, .level = 3}, .model = 1};
  archive.pack("gone", slot_of(tokens).modelled_bytes());
  archive.pack("kept", kept);
  archive.remove("gone");
  archive.model = 0;
  archive.compact();
  CHECK(with_strangers(archive) == 1);
  const size_t before = archive.bytes().size() - kFirstRecordOffset;
  archive.model = 1;
  archive.compact();
  CHECK(with_strangers(archive) == 0);
  CHECK(archive.bytes().size() - kFirstRecordOffset < before / 4);
  CHECK((archive.unpack("kept") == kept));
}

TEST_CASE("packing again heals any record of a modelled session") {
  const Bytes file = slot_of(made_up_text(520, 1)).modelled_bytes();
  TestArchive sound{.options = kModel, .model = 1};
  sound.pack("a", file);
  sound.pack("b", file);
  for (const RecordHeader& record : sound.records()) {
    if (record.kind != RecordKind::kBlock && record.kind != RecordKind::kSegment) continue;
    TestArchive archive{.options = kModel, .model = 1};
    archive.files.put(TestArchive::kPath, sound.bytes());
    archive.flip_bit(record.offset + kRecordHeaderBytes + record.payload_bytes / 2);
    REQUIRE(archive.damaged().size() == 2);
    archive.pack("a", file);
    REQUIRE(archive.damaged().empty());
  }
}

TEST_CASE("a session of tokens keeps them and its cache's types, and no file") {
  Slot slot = slot_of(made_up_text(150, 1));
  slot.type = ElementType::kBf16;
  slot.transposed = true;
  slot.state_values = 64;
  const Codec codec = GENERATE(Codec::kTokens, Codec::kCodedTokens);
  TestArchive archive{.options = {.codec = codec}, .model = 1};
  CHECK(archive.pack("a", slot.bytes()) < 1000);
  CHECK(archive.pack("a", slot.bytes()) == 0);
  CHECK(session_of(archive, "a").recipe == Recipe{slot.type, slot.type, true});
  CHECK(error_of([&] { archive.unpack("a"); }) == ErrorKind::kUnsupported);
  archive.model = 0;
  archive.compact();
  CHECK(error_of([&] { tokens_of(archive, "a"); }) ==
        (codec == Codec::kTokens ? std::nullopt : std::optional(ErrorKind::kModelMismatch)));
  archive.model = 1;
  CHECK(tokens_of(archive, "a") == slot.tokens);

  Session forged = session_of(archive, "a");
  ++forged.info.digest.low;
  archive.change([&](ArchiveWriter& writer, SessionWriter&) { writer.put_session(forged); });
  CHECK(archive.damaged().size() == 1);

  slot.tokens[5] = -1;
  archive.pack("image", slot.bytes());
  CHECK((archive.unpack("image") == slot.bytes()));
}

TEST_CASE("random packs, removals and changes of codec lose nothing", "[stress]") {
  std::mt19937 random(1);
  constexpr std::array kCodecs{Codec::kModel, Codec::kModel,  Codec::kModel,      Codec::kExact,
                               Codec::kExact, Codec::kTokens, Codec::kCodedTokens};
  const auto options = [&] {
    return CodingOptions{.codec = kCodecs[random() % kCodecs.size()],
                         .level = static_cast<int>(random() % 9) + 1};
  };
  TestArchive archive{.threads = 2, .model = 1};
  std::map<std::string, Slot> slots;
  std::vector<Token> last;
  for (size_t step = 0; step < sweep(60, 1500); ++step) {
    const std::string name(1, static_cast<char>('a' + random() % 5));
    const uint32_t action = slots.empty() ? 0 : random() % 10;
    if (action < 6) {
      last = branch(last, last.size() - random() % (last.size() / 2 + 1), random() % 40 + 1, step);
      Slot& slot = slots[name] = slot_of(last);
      slot.jitter = random() % 5 / 4;
      archive.options = options();
      archive.pack(name, slot.modelled_bytes());
    } else if (action < 8 && slots.erase(name) != 0) {
      archive.remove(name);
    } else {
      const CodingOptions recoding = options();
      archive.model = action == 8 ? random() % 2 : 1;
      if (random() % 2 == 0) archive.free_in_place();
      archive.compact(action == 9 ? &recoding : nullptr);
      if (archive.model == 1) REQUIRE(with_strangers(archive) == 0);
      archive.model = 1;
    }
    REQUIRE(archive.damaged().empty());
    for (const auto& [key, slot] : slots) {
      REQUIRE((session_of(archive, key).info.is_tokens_only()
                   ? tokens_of(archive, key) == slot.tokens
                   : archive.unpack(key) == slot.modelled_bytes()));
    }
  }
}

}  // namespace
}  // namespace kvtrie::test
