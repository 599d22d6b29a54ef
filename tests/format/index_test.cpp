#include <random>

#include "tests/support/checks.h"
#include "tests/support/slots.h"
#include "tests/support/test_archive.h"

namespace kvtrie::test {
namespace {

TEST_CASE("the index behaves like an ordered map, across commits") {
  std::mt19937_64 random(1);
  // Few distinct nibbles, so that keys share long prefixes.
  const auto random_key = [&] {
    return IndexKey(static_cast<IndexTable>(random() % 3),
                    {.low = random() & 0x3000000000000033, .high = random() & 0x1100000300000001});
  };
  Bytes file(kFirstRecordOffset);
  uint64_t root = 0;
  std::map<IndexKey, std::string> expected;
  for (int commit = 0; commit < 200; ++commit) {
    const Bytes committed = file;
    const MemorySource source(committed);
    Index index(&source, root, committed.size());
    for (int step = 0; step < 40; ++step) {
      const IndexKey key = random_key();
      const auto next = expected.lower_bound(key);
      const std::optional<IndexEntry> found = index.first_from(key);
      REQUIRE(
          (found ? next != expected.end() && found->key == next->first : next == expected.end()));
      REQUIRE(index.find(key) ==
              (expected.contains(key) ? std::optional(expected[key]) : std::nullopt));
      if (random() % 100 < (commit < 100 ? 70U : 20U)) {
        index.put(key, expected[key] = std::to_string(random() % 1000));
      } else if (found) {
        index.erase(found->key);
        expected.erase(found->key);
      }
    }
    std::map<IndexKey, std::string> listed;
    index.for_each([&](const IndexKey& key, const std::string& value) {
      listed.emplace_hint(listed.end(), key, value);
    });
    REQUIRE((listed == expected));
    root = index.flush([&](const IndexNode& node) {
      const uint64_t offset = file.size();
      write_index_node(node, offset, file);
      return offset;
    });
  }
}

TEST_CASE("prefix lookup agrees with a search of every session") {
  std::mt19937_64 random(2);
  const auto random_text = [&] {
    std::vector<Token> tokens(random() % 7);
    for (Token& token : tokens) token = static_cast<Token>(random() % 2);
    return tokens;
  };
  TestArchive archive;
  std::map<std::string, std::vector<Token>> stored;
  for (int step = 0; step < 400; ++step) {
    const std::string name = std::to_string(random() % 12);
    if (stored.contains(name) && random() % 3 == 0) {
      archive.remove(name);
      stored.erase(name);
    } else {
      archive.pack(name,
                   Slot{.tokens = stored[name] = random_text(), .layers = 1, .width = 16}.bytes());
    }
    if (step % 50 == 49) archive.compact();
    Archive reading(TestArchive::kPath, archive.files);
    TokenIndex::check(reading);
    REQUIRE_FALSE(reading.health().index_rebuilt);
    Runtime runtime;
    SessionReader reader(reading, runtime);
    TokenIndex index(reading, reader);
    const std::vector<Token> prompt = random_text();
    uint32_t any = 0;
    uint32_t whole = 0;
    bool continued = false;
    for (const auto& [other, tokens] : stored) {
      const auto common =
          static_cast<uint32_t>(std::ranges::mismatch(prompt, tokens).in1 - prompt.begin());
      any = std::max(any, common);
      if (common == tokens.size()) whole = std::max(whole, common);
      continued = continued || (common == prompt.size() && tokens.size() > common);
    }
    const auto found = [&](const ModelIdentity& identity, bool rewinds) {
      const auto usable = [&](const Session& session, uint32_t common) {
        return rewinds || common == session.info.tokens ? common : 0;
      };
      return index.longest_prefix(identity, prompt, usable).value_or(PrefixMatch()).tokens;
    };
    REQUIRE(found({}, true) == any);
    REQUIRE(found({}, false) == whole);
    REQUIRE(found({.weights = {.low = 1}}, true) == 0);
    if (whole == prompt.size() && whole != 0) REQUIRE(index.is_continued({}, prompt) == continued);
  }
}

TEST_CASE("one more session reads and writes little more in a large archive than in a small one") {
  const auto cost = [](size_t sessions) {
    TestArchive archive;
    archive.change([&](ArchiveWriter&, SessionWriter& writer) {
      for (size_t i = 0; i < sessions; ++i) {
        const Bytes file = random_bytes(8, i);
        writer.pack(MemorySource(file), opaque_layout(8), {.name = std::to_string(i)}, false);
      }
    });
    size_t calls = 0;
    archive.files.before_each_call([&](std::string_view) { ++calls; });
    const uint64_t added = archive.pack("new", Slot{.tokens = random_tokens(4, 1)}.bytes());
    return std::pair(calls, added);
  };
  const auto [few_calls, few_bytes] = cost(100);
  const auto [many_calls, many_bytes] = cost(10000);
  CHECK(many_calls < 2 * few_calls);
  CHECK(many_bytes < 2 * few_bytes);
}

}  // namespace
}  // namespace kvtrie::test
