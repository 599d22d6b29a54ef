#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_floating_point.hpp>

#include "format/train/profile_trainer.h"
#include "tests/support/checks.h"
#include "tests/support/slots.h"
#include "tests/support/test_archive.h"
#include "tools/formats/cache_format.h"

namespace kvtrie::test {
namespace {

Slot echoing(size_t tokens, uint64_t seed) {
  return {.tokens = random_tokens(tokens, seed), .echoes = true};
}

uint64_t size_alone(const Slot& slot, const CodingOptions& options = {}) {
  TestArchive fresh{.options = options};
  fresh.pack("b", slot.bytes());
  return fresh.bytes().size();
}

// The order of the records moves the lengths of the index's offsets.
auto about(uint64_t size_bytes) {
  return Catch::Matchers::WithinAbs(static_cast<double>(size_bytes), 16);
}

size_t profiles_in(TestArchive& archive) {
  return static_cast<size_t>(
      std::ranges::count(archive.records(), RecordKind::kProfile, &RecordHeader::kind));
}

TEST_CASE("a profile is stored once, is used from then on, and goes with its last session") {
  const ProfileFile profile = echo_profile(echoing(1, 1));
  TestArchive archive{.options = {.profile = &profile}};
  archive.pack("a", echoing(600, 1).bytes());
  const uint64_t given = archive.pack("b", echoing(600, 2).bytes());
  archive.options = {};
  const uint64_t remembered = archive.pack("c", echoing(600, 3).bytes());
  archive.options.level = 2;
  const uint64_t unused = archive.pack("d", echoing(600, 4).bytes());
  CHECK(profiles_in(archive) == 1);
  CHECK(std::max(given, remembered) < unused * 6 / 10);
  archive.remove("a");
  archive.compact();
  CHECK(profiles_in(archive) == 1);
  CHECK((archive.unpack("c") == echoing(600, 3).bytes()));
  archive.remove("b");
  archive.remove("c");
  archive.compact();
  CHECK(profiles_in(archive) == 0);
  CHECK_THAT(archive.bytes().size(), about(size_alone(echoing(600, 4))));
}

TEST_CASE("a profile that does not help costs only its own bytes") {
  const Slot slot{.tokens = random_tokens(600, 1)};
  const ProfileFile profile = echo_profile(slot);
  CHECK(size_alone(slot, {.profile = &profile}) <=
        size_alone(slot) + profile.predictor_bytes(0).size() + 1000);
}

TEST_CASE("compaction applies a profile or takes it away, only when asked", "[threads]") {
  Slot slot = echoing(700, 1);
  slot.window = 40;
  const ProfileFile profile = echo_profile(slot);
  const CodingOptions with{.profile = &profile};
  const CodingOptions without{.level = 2};
  TestArchive archive{.threads = 3};
  archive.pack("b", slot.bytes());
  archive.compact(&with);
  CHECK_THAT(archive.bytes().size(), about(size_alone(slot, with)));
  CHECK(archive.bytes().size() < size_alone(slot) * 7 / 10);
  archive.compact();
  CHECK_THAT(archive.bytes().size(), about(size_alone(slot, with)));
  CHECK((archive.unpack("b") == slot.bytes()));
  archive.compact(&without);
  CHECK_THAT(archive.bytes().size(), about(size_alone(slot)));
  CHECK((archive.unpack("b") == slot.bytes()));
}

TEST_CASE("segments of several blocks share prefixes and decode on any threads", "[threads]") {
  Slot slot = echoing(530, 1);
  slot.layers = 9;
  slot.width = 128;
  Slot branch = slot;
  branch.tokens = branch_of(slot.tokens, 300, 5, 2);
  const ProfileFile profile = echo_profile(slot);
  TestArchive archive{.threads = 3, .options = {.profile = &profile}};
  CHECK(archive.pack("a", slot.bytes()) < slot.bytes().size() / 2);
  PackResult result;
  archive.pack("b", branch.bytes(), &result);
  CHECK(result.shared_tokens == 300);
  for (const size_t threads : {1U, 4U}) {
    archive.threads = threads;
    CHECK((archive.unpack("a") == slot.bytes()));
    CHECK((archive.unpack("b") == branch.bytes()));
  }
}

TEST_CASE("near-copies lean on the first copy, and outlive it", "[threads]") {
  Slot slot = echoing(700, 1);
  const ProfileFile profile = echo_profile(slot);
  const CodingOptions options{.profile = GENERATE(false, true) ? &profile : nullptr};
  TestArchive archive{.threads = 2, .options = options};
  const uint64_t first = archive.pack("a", slot.bytes());
  std::map<std::string, Slot> copies;
  for (const char* const name : {"b", "c"}) {
    ++slot.jitter;
    CHECK(archive.pack(name, (copies[name] = slot).bytes()) < first * 4 / 10);
  }
  archive.remove("a");
  archive.compact();
  CHECK(archive.bytes().size() < size_alone(slot, options) * 15 / 10);
  CHECK((archive.unpack("b") == copies["b"].bytes()));
  archive.remove("c");
  archive.compact();
  CHECK_THAT(archive.bytes().size(), about(size_alone(copies["b"], options)));
}

TEST_CASE("another model's rows for the same tokens are no near-copy") {
  Slot slot{.tokens = random_tokens(100, 1)};
  TestArchive archive;
  archive.pack("a", slot.bytes());
  const std::vector<RecordHeader> records = archive.records();
  slot.model = 2;
  archive.pack("b", slot.bytes());
  archive.flip_bit(std::ranges::max(records, {}, &RecordHeader::payload_bytes).end() - 6);
  CHECK(archive.damaged() == std::set<std::string>{"a"});
}

TEST_CASE("damage to a profile or a base is named, does not spread, and heals", "[stress]") {
  const ProfileFile profile = echo_profile(echoing(1, 1));
  Slot near = echoing(40, 1);
  near.jitter = 1;
  const std::map<std::string, Bytes> files{
      {"base", echoing(40, 1).bytes()}, {"near", near.bytes()}, {"other", echoing(40, 2).bytes()}};
  TestArchive whole{.options = {.profile = &profile}};
  for (const auto& [name, file] : files) whole.pack(name, file);
  ++near.jitter;
  std::set<std::set<std::string>> outcomes;
  for (const RecordHeader& record : whole.records()) {
    INFO("record of kind " << static_cast<int>(record.kind) << " at " << record.offset);
    TestArchive archive{.files = whole.files};
    archive.flip_bit(record.end() - 6);
    const std::set<std::string> damaged = archive.damaged();
    outcomes.insert(damaged);
    for (const auto& [name, file] : files)
      REQUIRE((archive.try_unpack(name) ==
               (damaged.contains(name) ? std::nullopt : std::optional(file))));
    archive.pack("new", echoing(40, 3).bytes());
    archive.pack("new near", near.bytes());
    REQUIRE(std::ranges::includes(damaged, archive.damaged()));  // shared tokens are healed
    archive.options.profile = &profile;
    for (const std::string& name : damaged) archive.pack(name, files.at(name));
    REQUIRE(archive.damaged().empty());
    archive.compact();
    for (const auto& [name, file] : files) REQUIRE((archive.unpack(name) == file));
  }
  CHECK(outcomes.contains({"base", "near", "other"}));
  CHECK(outcomes.contains({"base", "near"}));
  CHECK(outcomes.contains({"near"}));
}

TEST_CASE("a profile file comes back, and any flipped bit or cut is refused") {
  const ProfileFile profile = echo_profile({.tokens = {1}, .layers = 1, .width = 16});
  Bytes bytes(1 << 16);
  MemorySink sink(bytes);
  bytes.resize(profile.write(sink));
  const auto read = [](const Bytes& content) {
    MemoryFiles files;
    files.put("p.kvp", content);
    return ProfileFile::read(*files.open("p.kvp", Access::kRead));
  };
  CHECK(read(bytes).id() == profile.id());
  for (size_t at = 0; at < bytes.size(); ++at) {
    INFO("byte " << at);
    Bytes flipped = bytes;
    flipped[at] ^= static_cast<uint8_t>(1 << at % 8);
    REQUIRE(error_of([&] { read(flipped); }) ==
            (at < 12 ? ErrorKind::kUnsupported : ErrorKind::kCorrupt));
    REQUIRE(error_of([&] { read({bytes.data(), bytes.data() + at}); }) ==
            (at < 8 ? ErrorKind::kUnsupported : ErrorKind::kCorrupt));
  }
}

TEST_CASE("training finds how planes follow one another, and counts a shared row once") {
  Runtime runtime;
  ProfileTrainer trainer({}, kvtrie_make_regression, runtime);
  const auto add = [&](const Slot& slot) {
    const Bytes file = slot.bytes();
    trainer.add(MemorySource(file), import_file(MemorySource(file)).layout, Rotation::kOff);
  };
  add(echoing(300, 1));
  add(echoing(400, 1));
  CHECK(trainer.rows() == 399);
  CHECK(error_of([&] { trainer.fit({}); }) == ErrorKind::kInvalidArgument);
  add(echoing(3000, 1));
  const ProfileFile profile = trainer.fit({});
  const Slot unseen = echoing(2000, 2);
  CHECK(size_alone(unseen, {.profile = &profile}) < size_alone(unseen) * 6 / 10);
}

}  // namespace
}  // namespace kvtrie::test
