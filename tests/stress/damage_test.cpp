#include <catch2/generators/catch_generators.hpp>

#include "tests/support/checks.h"
#include "tests/support/slots.h"
#include "tests/support/test_archive.h"

namespace kvtrie::test {
namespace {

using Files = std::map<std::string, Bytes>;

// Under 16 KiB, with shared rows, a predicted block, a window, a state, a replacement and a
// removal.
struct SmallArchive {
  TestArchive archive;
  Files files;
  std::vector<std::pair<uint64_t, Files>> commits{{kFirstRecordOffset, {}}};

  SmallArchive() {
    const Slot slot{
        .tokens = random_tokens(36, 1), .layers = 1, .width = 16, .type = ElementType::kBf16};
    put("a", slot.bytes());
    put("b", random_bytes(30, 2));
    put("gone", random_bytes(10, 3));
    Slot branch = slot;
    branch.tokens = branch_of(slot.tokens, 30, 2, 4);
    branch.window = 2;
    branch.state_values = 4;
    put("b", branch.bytes());
    archive.remove("gone");
    files.erase("gone");
    commits.emplace_back(archive.bytes().size(), files);
    REQUIRE(archive.bytes().size() <= 16384);
  }

  void put(const std::string& name, const Bytes& file) {
    archive.pack(name, files[name] = file);
    commits.emplace_back(archive.bytes().size(), files);
  }
};

// Each session is exact or an error, and verify names those that are an error. Returns how many
// are.
size_t check_exact_or_error(const Bytes& bytes, const Files& files) {
  TestArchive archive;
  archive.files.put(TestArchive::kPath, bytes);
  std::set<std::string> failed;
  for (const auto& [name, file] : files) {
    const std::optional<Bytes> unpacked = archive.try_unpack(name);
    if (!unpacked) failed.insert(name);
    if (unpacked && *unpacked != file) FAIL("wrong bytes for " << name);
  }
  if (!files.contains("gone") && archive.try_unpack("gone")) FAIL("a removed session came back");
  Archive reading(TestArchive::kPath, archive.files);
  reading.check_index();
  if (!reading.health().records_lost && archive.damaged() != failed)
    FAIL("verify and unpack disagree");
  return failed.size();
}

TEST_CASE("every flipped bit gives exact output or an error", "[stress]") {
  const SmallArchive small;
  Bytes bytes = small.archive.bytes();
  size_t harmful = 0;
  for (size_t bit = 0; bit < 8 * bytes.size(); bit += sweep(7, 1)) {
    INFO("bit " << bit);
    bytes[bit / 8] ^= static_cast<uint8_t>(1 << bit % 8);
    const size_t failed = check_exact_or_error(bytes, small.files);
    // One bad slot costs nothing, and never rolls the archive back.
    if (bit / 8 < kFirstRecordOffset && failed != 0) FAIL("damage to the header cost a session");
    harmful += failed != 0 ? 1 : 0;
    bytes[bit / 8] ^= static_cast<uint8_t>(1 << bit % 8);
  }
  CHECK(harmful > 1000);
}

TEST_CASE("a zeroed sector, or two that are swapped, give exact output or an error", "[stress]") {
  const SmallArchive small;
  const size_t size = small.archive.bytes().size();
  size_t harmful = 0;
  for (const size_t sector : {64U, 512U, 4096U}) {
    for (size_t start = 0; start < size; start += sector) {
      INFO(sector << " bytes at " << start);
      Bytes bytes = small.archive.bytes();
      std::fill_n(&bytes[start], std::min(sector, size - start), 0);
      harmful += check_exact_or_error(bytes, small.files);
      for (size_t other = kFirstRecordOffset;
           other < start && sector == 512 && start + sector <= size; other += sector) {
        bytes = small.archive.bytes();
        std::swap_ranges(&bytes[other], &bytes[other] + sector, &bytes[start]);
        harmful += check_exact_or_error(bytes, small.files);
      }
    }
  }
  CHECK(harmful > 50);
}

TEST_CASE("an archive cut at any length reads as its last whole commit, and says so", "[stress]") {
  const SmallArchive small;
  const Bytes& whole = small.archive.bytes();
  for (size_t size = 0; size < whole.size(); size += sweep(size < kFirstRecordOffset ? 61 : 1, 1)) {
    INFO("size " << size);
    TestArchive archive;
    archive.files.put(TestArchive::kPath, Bytes(whole.data(), whole.data() + size));
    REQUIRE(error_of([&] { archive.pack("new", random_bytes(5, 5)); }) == ErrorKind::kCorrupt);
    REQUIRE(archive.bytes().size() == size);
    if (size < 8) continue;
    Archive reading(TestArchive::kPath, archive.files);
    REQUIRE(reading.health().commits_lost);
    Files expected;
    for (const auto& [end, files] : small.commits) expected = end <= size ? files : expected;
    REQUIRE(reading.sessions().size() == expected.size());
    REQUIRE(check_exact_or_error(archive.bytes(), expected) == 0);
  }
}

TEST_CASE(
    "junk after the end is ignored, and so are the commits of an archive inside the archive") {
  const SmallArchive small;
  TestArchive outer;
  outer.pack("first", random_bytes(10, 6));
  Bytes bytes = outer.bytes();
  ByteWriter(bytes).bytes(ByteView(small.archive.bytes()).subspan(kFirstRecordOffset));
  outer.files.put(TestArchive::kPath, bytes);
  CHECK(Archive(TestArchive::kPath, outer.files).sessions().size() == 1);
  // With both slots gone, the records alone decide.
  outer.flip_bit(20);
  outer.flip_bit(kSectorBytes + 20);
  CHECK(Archive(TestArchive::kPath, outer.files).sessions().size() == 1);
  outer.files.put(TestArchive::kPath, bytes);
  outer.pack("inner", small.archive.bytes());
  CHECK((outer.unpack("inner") == small.archive.bytes()));
  CHECK(outer.damaged().empty());
}

// A root, two branches, four leaves and an unrelated session.
struct Tree {
  TestArchive archive;
  Files files;
  std::vector<std::pair<uint64_t, std::string>> ends;  // of each session's records

  Tree() {
    const std::vector<Token> root = random_tokens(40, 1);
    put("r", root);
    for (const uint64_t branch : {0U, 1U}) {
      const std::vector<Token> tokens = branch_of(root, 40, 30, 10 + branch);
      put(fmt::format("r{}", branch), tokens);
      for (const uint64_t leaf : {0U, 1U})
        put(fmt::format("r{}{}", branch, leaf), branch_of(tokens, 70, 20, 20 + 2 * branch + leaf));
    }
    put("unrelated", random_tokens(50, 2));
  }

  void put(const std::string& name, const std::vector<Token>& tokens) {
    archive.pack(name, files[name] = Slot{.tokens = tokens}.bytes());
    ends.emplace_back(archive.bytes().size(), name);
  }

  const std::string& owner(const RecordHeader& record) const {
    return std::ranges::find_if(ends, [&](const auto& end) { return record.offset < end.first; })
        ->second;
  }

  std::set<std::string> dependants(const RecordHeader& record) const {
    if (record.kind == RecordKind::kSession) return {owner(record)};
    std::set<std::string> names;
    for (const auto& [name, file] : files) {
      if ((record.kind == RecordKind::kBlock || record.kind == RecordKind::kSegment) &&
          name.starts_with(owner(record)))
        names.insert(name);
    }
    return names;
  }
};

TEST_CASE("damage costs only its dependants, does not spread, is not hidden, and heals",
          "[stress]") {
  const bool in_header = GENERATE(false, true);
  Tree tree;
  for (const RecordHeader& record : tree.archive.records()) {
    INFO("record of kind " << static_cast<int>(record.kind) << " for " << tree.owner(record));
    TestArchive archive{.files = tree.archive.files};
    archive.flip_bit(in_header ? record.offset + 9 : record.end() - 6);
    const std::set<std::string> expected = tree.dependants(record);
    REQUIRE(archive.damaged() == expected);
    REQUIRE(check_exact_or_error(archive.bytes(), tree.files) == expected.size());

    const Bytes sibling = Slot{.tokens = branch_of(random_tokens(40, 1), 25, 10, 3)}.bytes();
    archive.pack("sibling", sibling);
    REQUIRE((archive.unpack("sibling") == sibling));
    REQUIRE(archive.damaged() == expected);
    if (!expected.empty()) REQUIRE(error_of([&] { archive.compact(); }) == ErrorKind::kCorrupt);

    archive.pack(tree.owner(record), tree.files[tree.owner(record)]);
    REQUIRE(archive.damaged().empty());
    archive.compact();
    REQUIRE(check_exact_or_error(archive.bytes(), tree.files) == 0);
  }
}

TEST_CASE("a reader works around a destroyed index, and the next writer replaces it") {
  Tree tree;
  tree.archive.remove("r00");
  tree.files.erase("r00");
  Bytes bytes = tree.archive.bytes();
  for (const RecordHeader& record : tree.archive.records()) {
    if (record.kind == RecordKind::kIndex)
      std::fill(&bytes[record.offset], &bytes[record.end()], 0);
  }
  tree.archive.files.put(TestArchive::kPath, bytes);
  for (const bool rebuilds : {true, false}) {
    Archive reading(TestArchive::kPath, tree.archive.files);
    Runtime runtime;
    SessionReader reader(reading, runtime);
    const auto match = TokenIndex(reading, reader)
                           .longest_prefix({}, random_tokens(45, 2),
                                           [](const Session&, uint32_t common) { return common; });
    CHECK(match.value_or(PrefixMatch()).tokens == 45);
    CHECK(reading.sessions().size() == tree.files.size());
    CHECK(reading.health().index_rebuilt == rebuilds);
    CHECK(check_exact_or_error(tree.archive.bytes(), tree.files) == 0);
    tree.put("new", random_tokens(9, 7));
  }
}

}  // namespace
}  // namespace kvtrie::test
