#include <random>

#include "tests/support/checks.h"
#include "tests/support/slots.h"
#include "tests/support/test_archive.h"

namespace kvtrie::test {
namespace {

uint64_t size_alone(ByteView file) {
  TestArchive fresh;
  fresh.pack("b", file);
  return fresh.bytes().size();
}

bool holds(const Bytes& archive, ByteView part) {
  return text_of(archive).find(text_of(part)) != std::string_view::npos;
}

TEST_CASE("removing a model's sessions and compacting leaves what a fresh pack would") {
  TestArchive archive;
  const Bytes kept = Slot{.tokens = random_tokens(900, 1), .model = 2}.bytes();
  archive.pack("a1", Slot{.tokens = random_tokens(900, 1)}.bytes());
  archive.pack("b", kept);
  archive.pack("a2", Slot{.tokens = random_tokens(400, 2)}.bytes());
  archive.remove("a1");
  archive.remove("a2");
  archive.compact();
  CHECK(archive.bytes().size() <= size_alone(kept) * 101 / 100);
  CHECK((archive.unpack("b") == kept));
}

TEST_CASE("compaction merges many appends into what one pack gives", "[threads]") {
  TestArchive archive{.threads = 3};
  Slot slot{.layers = 1, .window = 30};
  for (size_t count = 1; count <= 560; count += 1 + count % 4) {
    slot.tokens = random_tokens(count, 3);
    archive.pack("b", slot.bytes());
  }
  archive.compact();
  CHECK(archive.bytes().size() <= size_alone(slot.bytes()) * 101 / 100);
  CHECK((archive.unpack("b") == slot.bytes()));
}

TEST_CASE("the turns of one run stay one copy when the first is removed") {
  TestArchive archive;
  const auto turn = [](size_t count) { return Slot{.tokens = random_tokens(count, 4)}.bytes(); };
  for (const size_t count : {64U, 128U, 192U}) archive.pack(std::to_string(count), turn(count));
  archive.remove("64");
  archive.compact();
  CHECK(archive.bytes().size() <= size_alone(turn(192)) * 101 / 100);
  CHECK((archive.unpack("128") == turn(128)));
  CHECK((archive.unpack("192") == turn(192)));
}

TEST_CASE("compaction leaves nothing of a removed conversation, even inside a shared block") {
  // Rows of noise are stored as they are, so they can be searched for.
  Slot secret{.tokens = random_tokens(6, 5), .layers = 1, .width = 32, .type = ElementType::kQ8};
  Bytes file = secret.bytes();
  const Bytes last_row = random_bytes(34, 6);
  std::ranges::copy(last_row, file.end() - 34);
  TestArchive archive;
  archive.pack("the secret name", file);
  secret.tokens = branch_of(secret.tokens, 5, 1, 7);
  archive.pack("kept", secret.bytes());
  archive.remove("the secret name");
  REQUIRE(holds(archive.bytes(), last_row));
  archive.compact();
  CHECK_FALSE(holds(archive.bytes(), last_row));
  CHECK_FALSE(holds(archive.bytes(), bytes_of(std::string_view("secret"))));
  CHECK((archive.bytes().size() ==
         size_alone(secret.bytes()) + 6));  // "kept" for "b", in record and index
}

Slot random_slot(std::mt19937_64& random, const std::map<std::string, Slot>& stored) {
  Slot slot{.model = random() % 2, .layers = 1, .width = 16};
  slot.window = random() % 3 == 0 ? 12 : 0;
  slot.state_values = random() % 5 == 0 ? 16 : 0;
  if (!stored.empty() && random() % 4 != 0)
    slot = std::next(stored.begin(), static_cast<ptrdiff_t>(random() % stored.size()))->second;
  const size_t kept =
      slot.tokens.size() - (random() % 2 == 0 ? 0 : random() % (slot.tokens.size() + 1));
  slot.tokens =
      branch_of(slot.tokens, kept, random() % (random() % 20 == 0 ? 600 : 40), random() % 3);
  slot.echoes = slot.model == 1;
  if (random() % 3 == 0) slot.jitter = random() % 3;
  slot.transposed = random() % 4 == 0;
  slot.rotate_cells = static_cast<uint32_t>(random() % 4 == 0 ? random() : 0);
  slot.checkpoints.clear();
  if (slot.window != 0 && kept != 0 && random() % 2 == 0)
    slot.checkpoints.push_back(static_cast<uint32_t>(kept));
  return slot;
}

TEST_CASE("random packs, removals and all ways of freeing space agree with a plain map",
          "[stress]") {
  const ProfileFile profile = echo_profile({.tokens = {1}, .layers = 1, .width = 16, .window = 12});
  for (size_t seed = 0; seed < sweep(150, 10000); ++seed) {
    INFO("seed " << seed);
    std::mt19937_64 random(seed);
    TestArchive archive;
    std::map<std::string, Slot> stored;
    for (int step = 0; step < 18; ++step) {
      const std::string name = std::to_string(random() % 5);
      const uint64_t action = random() % 8;
      archive.options = {.level = random() % 4 == 0 ? 1 : kDefaultLevel,
                         .profile = random() % 4 == 0 ? &profile : nullptr};
      if (action == 0 && step != 0) {
        archive.compact(random() % 3 == 0 ? &archive.options : nullptr);
      } else if (action >= 6 && step != 0) {
        action == 6 && random() % 2 == 0 ? archive.copy_live_records() : archive.free_in_place();
        REQUIRE(archive.damaged().empty());
      } else if (action <= 2 && stored.erase(name) != 0) {
        archive.remove(name);
      } else {
        const Slot slot = random_slot(random, stored);
        archive.pack(name, (stored[name] = slot).bytes());
      }
    }
    Archive rebuilt(TestArchive::kPath, archive.files);
    REQUIRE(rebuilt.sessions().size() == stored.size());
    rebuilt.rebuild_index();
    REQUIRE_FALSE(rebuilt.health().records_lost);
    REQUIRE(rebuilt.sessions().size() == stored.size());
    for (const auto& [name, slot] : stored) REQUIRE((archive.unpack(name) == slot.bytes()));
  }
}

}  // namespace
}  // namespace kvtrie::test
