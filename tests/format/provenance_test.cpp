#include <catch2/generators/catch_generators.hpp>

#include "tests/support/checks.h"
#include "tests/support/slots.h"
#include "tests/support/test_archive.h"
#include "tools/formats/cache_format.h"

namespace kvtrie::test {
namespace {

struct MarkedArchive : TestArchive {
  Origin add(const std::string& name, ByteView file, Origin given = Origin::kImported) {
    const MemorySource source(file);
    Import import = import_file(source);
    import.info.name = name;
    import.info.origin = given;
    import.info.identity.weights.low = model;
    change([&](ArchiveWriter&, SessionWriter& writer) { import.pack(source, writer, true); });
    return origin_of(name);
  }
  Origin origin_of(const std::string& name) {
    Archive archive(kPath, files);
    return archive.read_info(archive.require_session(name)).origin;
  }
};

Bytes turn(size_t kept, size_t added, uint64_t seed = 2) {
  return Slot{.tokens = branch_of(random_tokens(kept, 1), kept, added, seed)}.bytes();
}

TEST_CASE("packing the same bytes again never makes them more trusted") {
  using enum Origin;
  const Origin stored = GENERATE(kComputed, kImported, kContinued, kShifted);
  const Origin given = GENERATE(kComputed, kImported, kContinued, kShifted);
  MarkedArchive archive;
  archive.add("a", turn(30, 0), stored);
  const bool is_more_doubtful = given > stored && given != kImported;
  CHECK(archive.add("a", turn(30, 0), given) == (is_more_doubtful ? given : stored));
}

TEST_CASE("a session with rows that only a continued one has is continued") {
  MarkedArchive archive;
  archive.model = 1;
  archive.add("trusted", turn(40, 10, 7));
  archive.add("doubtful", turn(100, 0), Origin::kContinued);
  archive.model = GENERATE(1U, 0U);
  const std::string name = GENERATE("doubtful", "another name");
  const auto origin_of = [&](const Bytes& file) {
    MarkedArchive copy = archive;
    return copy.add(name, file);
  };
  CHECK(origin_of(turn(100, 0)) == Origin::kContinued);
  CHECK(origin_of(turn(100, 20)) == Origin::kContinued);
  CHECK(origin_of(turn(70, 20)) == Origin::kContinued);
  CHECK(origin_of(turn(41, 0)) == Origin::kContinued);
  CHECK(origin_of(turn(40, 20)) == Origin::kImported);
  CHECK(origin_of(turn(30, 20)) == Origin::kImported);
  CHECK(origin_of(Slot{.tokens = random_tokens(120, 1), .model = 2}.bytes()) == Origin::kImported);
}

TEST_CASE("decoded lossy rows are known in any codec, and their originals stay trusted") {
  const Slot slot{.tokens = random_tokens(200, 1)};
  const ProfileFile profile = lossy_profile(slot);
  const CodingOptions lossy{.codec = Codec::kLossy, .profile = &profile, .max_kl = 0.01F};
  MarkedArchive archive;
  archive.options = lossy;
  const Origin origin = GENERATE(Origin::kComputed, Origin::kImported);
  archive.add("lossy", slot.bytes(), origin);
  const Bytes decoded = archive.unpack("lossy");
  CHECK(archive.add("lossy", decoded) == origin);
  CHECK(archive.add("lossy", decoded, Origin::kContinued) == origin);
  CHECK(archive.add("lossy", slot.bytes()) == origin);
  archive.options = {};
  CHECK(archive.add("exact copy", decoded) == Origin::kContinued);
  CHECK(archive.add("original", slot.bytes()) == Origin::kImported);
}

TEST_CASE("a doubt outlasts a change of codec, and compaction adds none") {
  const Slot slot{.tokens = random_tokens(100, 1)};
  const ProfileFile profile = lossy_profile(slot);
  const CodingOptions lossy{.codec = Codec::kLossy, .profile = &profile, .max_kl = 0.01F};
  MarkedArchive archive;
  archive.add("trusted", turn(80, 0));
  archive.add("doubtful", slot.bytes(), Origin::kContinued);
  SECTION("by packing") {
    archive.options = lossy;
    CHECK(archive.add("doubtful", slot.bytes()) == Origin::kContinued);
  }
  SECTION("by compacting") {
    archive.compact(&lossy);
    CHECK(archive.origin_of("doubtful") == Origin::kContinued);
    CHECK(archive.origin_of("trusted") == Origin::kImported);
  }
}

}  // namespace
}  // namespace kvtrie::test
