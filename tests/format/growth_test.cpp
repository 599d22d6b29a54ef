// Costs must grow in step with a conversation's turns. They are counted in calls to the file
// system.

#include <catch2/generators/catch_generators.hpp>

#include "format/session/previous_turn.h"
#include "tests/support/checks.h"
#include "tests/support/slots.h"
#include "tests/support/test_archive.h"
#include "tools/formats/cache_format.h"
#include "tools/library/eviction.h"

namespace kvtrie::test {
namespace {

constexpr size_t kTurnTokens = 3;

enum class Chat : uint8_t { kKeepsTurns, kReplacesTurns, kDropsEnds, kHasWindow, kHasState };

struct Conversation : TestArchive {
  Conversation(Chat its_kind, size_t turns) : kind(its_kind) {
    change([&](ArchiveWriter&, SessionWriter& writer) {
      for (size_t turn = 1; turn <= turns; ++turn) {
        const Bytes bytes = file(turn);
        const MemorySource source(bytes);
        Import import = import_file(source);
        import.info.name = name(turn);
        import.pack(source, writer, true);
      }
    });
  }

  std::string name(size_t turn) const {
    return kind == Chat::kReplacesTurns ? "chat" : std::to_string(turn);
  }
  Slot slot(size_t turn) const {
    const size_t count = turn * kTurnTokens;
    return {
        .tokens = branch_of(random_tokens(count, 1), count, kind == Chat::kDropsEnds ? 2 : 0, 2),
        .layers = 1,
        .width = 16,
        .window = kind == Chat::kHasWindow ? 8U : 0U,
        .state_values = kind == Chat::kHasState ? 16U : 0U};
  }
  Bytes file(size_t turn) const { return slot(turn).bytes(); }

  size_t calls_in(const std::function<void()>& work) {
    size_t calls = 0;
    files.before_each_call([&](std::string_view) { ++calls; });
    work();
    files.before_each_call({});
    return calls;
  }
  // Damages the block of K and V that this turn added.
  void damage(size_t turn) {
    Archive archive(kPath, files);
    const Session session = archive.read_session(archive.require_session(name(turn)));
    const Digest block = archive.read_segment(session.spans[1].back().end.segment)->bands[0].block;
    flip_bit(archive.find_block(block).value_or(RecordHeader()).end() - 1);
  }

  Chat kind;
};

TEST_CASE("an append reads as little after many turns as after few, and shares all that it can") {
  const Chat kind = GENERATE(Chat::kKeepsTurns, Chat::kReplacesTurns, Chat::kDropsEnds,
                             Chat::kHasWindow, Chat::kHasState);
  INFO("kind " << static_cast<int>(kind));
  const auto cost = [&](size_t turns) {
    Conversation chat(kind, turns);
    const Bytes next = chat.file(turns + 1);
    PackResult result;
    const size_t calls = chat.calls_in([&] { chat.pack(chat.name(turns + 1), next, &result); });
    CHECK(result.shared_tokens == turns * kTurnTokens);
    CHECK((chat.unpack(chat.name(turns + 1)) == next));
    CHECK(chat.damaged().empty());
    return calls;
  };
  CHECK(cost(250) < 2 * cost(50));
}

TEST_CASE("housekeeping reads in step with the turns") {
  const Chat kind = GENERATE(Chat::kKeepsTurns, Chat::kDropsEnds, Chat::kHasState);
  const auto costs = [&](size_t turns) {
    Conversation chat(kind, turns);
    const auto plan_eviction = [&] {
      Archive archive(TestArchive::kPath, chat.files);
      Runtime runtime;
      eviction_order(archive, runtime, measure_footprint(archive, archive.sessions()), {});
    };
    return std::array{chat.calls_in([&] { chat.damaged(); }), chat.calls_in(plan_eviction),
                      chat.calls_in([&] { chat.compact(); })};
  };
  const auto few = costs(20);
  const auto many = costs(200);
  for (size_t i = 0; i < few.size(); ++i) CHECK(many[i] <= 12 * few[i]);
}

TEST_CASE("an append takes nothing over from a turn whose rows differ anywhere") {
  Conversation chat(Chat::kKeepsTurns, 50);
  Bytes next = chat.file(51);
  next[next.size() - size_t{32} * (51 * kTurnTokens - 7)] ^= 1;  // This is in the V of token 7.
  PackResult result;
  chat.pack("next", next, &result);
  CHECK(result.shared_tokens == 7);
  CHECK((chat.unpack("next") == next));
}

TEST_CASE("an append heals recent damage, and older damage is named and healed by a full walk") {
  constexpr size_t kTurns = kCheckedPieces + 10;
  Conversation chat(Chat::kKeepsTurns, kTurns);
  chat.damage(kTurns - 20);
  REQUIRE(chat.damaged().size() == 21);
  chat.pack(chat.name(kTurns + 1), chat.file(kTurns + 1));
  REQUIRE(chat.damaged().empty());

  chat.damage(3);
  chat.pack(chat.name(kTurns + 2), chat.file(kTurns + 2));
  REQUIRE(chat.damaged().size() == kTurns);
  const size_t last = GENERATE_COPY(kTurns + 2, size_t{kFullWalkRows / kTurnTokens + 1});
  chat.pack(chat.name(last), chat.file(last));
  CHECK(chat.damaged().empty());
}

TEST_CASE("verify names just the windows that have a damaged row") {
  Conversation chat(Chat::kHasWindow, 12);
  for (const RecordHeader& record : chat.records()) {
    if (record.kind != RecordKind::kBlock && record.kind != RecordKind::kSegment) continue;
    TestArchive archive{.files = chat.files};
    archive.flip_bit(record.end() - 1);
    std::set<std::string> failed;
    for (size_t turn = 1; turn <= 12; ++turn) {
      if (!archive.try_unpack(chat.name(turn))) failed.insert(chat.name(turn));
    }
    REQUIRE_FALSE(failed.empty());
    REQUIRE(archive.damaged() == failed);
  }
}

TEST_CASE(
    "verify agrees with unpack about near-copies that are cut into other blocks than their base") {
  TestArchive sound;
  Slot slot{.tokens = random_tokens(512, 1), .layers = 3, .width = 512};
  sound.pack("base", slot.bytes());
  for (slot.jitter = 1; slot.jitter <= 2; ++slot.jitter) {
    slot.tokens.resize(slot.jitter == 1 ? 400 : 40);
    sound.pack(std::to_string(slot.jitter), slot.bytes());
  }
  REQUIRE(sound.damaged().empty());
  size_t most_failed = 0;
  for (const RecordHeader& record : sound.records()) {
    if (record.kind != RecordKind::kBlock || record.payload_bytes < 4096) continue;
    TestArchive archive{.files = sound.files};
    archive.flip_bit(record.end() - 1);
    std::set<std::string> failed;
    for (const char* const name : {"base", "1", "2"}) {
      if (!archive.try_unpack(name)) failed.insert(name);
    }
    REQUIRE(archive.damaged() == failed);
    most_failed = std::max(most_failed, failed.size());
  }
  CHECK(most_failed == 3);
}

TEST_CASE("prefix lookup finds the end of a long conversation, as its turns come and go") {
  Conversation chat(Chat::kKeepsTurns, 60);
  const auto found = [&](size_t turn) {
    Archive archive(TestArchive::kPath, chat.files);
    Runtime runtime;
    SessionReader reader(archive, runtime);
    const auto whole = [](const Session& session, uint32_t common) {
      return common == session.info.tokens ? common : 0;
    };
    const size_t count = turn * kTurnTokens + 1;
    return TokenIndex(archive, reader)
               .longest_prefix({}, branch_of(random_tokens(count, 1), count, 9, 5), whole)
               .value_or(PrefixMatch())
               .tokens /
           kTurnTokens;
  };
  for (const size_t turn : {60U, 40U, 41U, 59U, 30U}) {
    REQUIRE(found(turn) == turn);
    chat.remove(chat.name(turn));
    REQUIRE(found(turn) == (turn == 41 ? 39 : turn - 1));
  }
  chat.compact();
  CHECK((found(60) == 58 && found(41) == 39 && found(42) == 42));
}

}  // namespace
}  // namespace kvtrie::test
