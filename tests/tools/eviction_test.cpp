#include "tools/library/eviction.h"

#include <catch2/generators/catch_generators.hpp>

#include "tests/support/checks.h"
#include "tests/support/slots.h"
#include "tests/support/test_archive.h"

namespace kvtrie::test {
namespace {

constexpr int64_t kDay = 86400;
constexpr int64_t kNow = 100 * kDay;

struct History {
  int64_t idle_s = kDay;
  uint64_t uses = 0;
  Origin origin = Origin::kImported;
};

struct UsedArchive : TestArchive {
  void add(const std::string& name, const Slot& slot, History history = {}) {
    pack(name, slot.bytes());
    change([&](ArchiveWriter& writer, SessionWriter& sessions) {
      Session session = writer.read_session(writer.require_session(name));
      session.info.stored_s = kNow - history.idle_s;
      session.info.origin = history.origin;
      sessions.put(session);
      writer.put_use(name, {.count = history.uses, .last_s = session.info.stored_s});
    });
  }

  std::vector<Eviction> order(const std::set<std::string>& pinned = {}) {
    Archive archive(kPath, files);
    Runtime runtime;
    return eviction_order(archive, runtime, measure_footprint(archive, archive.sessions()),
                          {.pinned = pinned, .now_s = kNow});
  }
  // A superseded session is in brackets.
  std::string names(const std::set<std::string>& pinned = {}) {
    std::string text;
    for (const Eviction& one : order(pinned))
      text += (text.empty() ? "" : ", ") + (one.superseded ? "(" + one.name + ")" : one.name);
    return text;
  }
  uint64_t uses(const std::string& name) { return Archive(kPath, files).read_use(name).count; }
};

Slot chat(size_t tokens, uint64_t seed) { return {.tokens = random_tokens(tokens, seed)}; }
Slot branch(const Slot& from, size_t kept, size_t count, uint64_t seed) {
  Slot slot = from;
  slot.tokens = branch_of(from.tokens, kept, count, seed);
  return slot;
}

TEST_CASE("eviction takes superseded turns, then what is worth least for its own bytes") {
  UsedArchive archive;
  const Slot prompt = chat(500, 8);
  archive.add("early turn", branch(prompt, 500, 50, 9), {.uses = 3});
  archive.add("late turn", branch(prompt, 500, 100, 9));
  archive.add("sibling", branch(prompt, 500, 90, 10), {.idle_s = 2 * kDay});
  archive.add("stale", chat(600, 11), {.idle_s = 50 * kDay});
  archive.add("alone", chat(600, 12));
  archive.add("used", chat(600, 13), {.uses = 2});
  archive.add("pinned", chat(600, 14), {.idle_s = 99 * kDay});
  // The sibling's prompt is no loss, and the late turn serves the early one's users.
  CHECK(archive.names({"pinned"}) == "(early turn), stale, sibling, alone, used, late turn");
  // Each estimate is close to what compaction then leaves.
  for (const Eviction& eviction : archive.order({"pinned"})) {
    archive.remove(eviction.name);
    archive.compact();
    CHECK(archive.bytes().size() <= eviction.remaining_bytes * 102 / 100);
    CHECK(archive.bytes().size() >= eviction.remaining_bytes * 98 / 100);
  }
}

TEST_CASE("seconds count in eviction, and a conversation in use goes last") {
  UsedArchive archive;
  archive.add("a", chat(300, 1), {.idle_s = 2});
  archive.add("b", chat(300, 2), {.idle_s = 20});
  archive.add("in use", chat(300, 3), {.idle_s = 200, .uses = 1});
  archive.add("popular", chat(300, 4), {.idle_s = 3600, .uses = 1000});
  CHECK(archive.names() == "b, a, popular, in use");
}

TEST_CASE("a session is superseded only by one that can supply its prefix") {
  UsedArchive archive;
  archive.model = 1;
  Slot early = chat(100, 1);
  const auto supersedes = [&](const std::function<void(Slot&)>& change, History history = {}) {
    Slot late = branch(early, 100, 50, 2);
    change(late);
    archive.add("early", early);
    archive.add("late", late, history);
    const bool result = archive.order({"late"}).front().superseded;
    for (const char* const name : {"early", "late"}) archive.remove(name);
    return result;
  };
  const auto same = [](Slot&) {};
  CHECK(supersedes(same));
  CHECK(supersedes([](Slot& slot) { slot.jitter = 1; }));
  CHECK(supersedes(same, {.origin = Origin::kComputed}));
  CHECK_FALSE(supersedes(same, {.origin = Origin::kShifted}));
  CHECK_FALSE(supersedes(same, {.origin = Origin::kContinued}));
  CHECK_FALSE(supersedes([](Slot& slot) { slot.type = ElementType::kQ8; }));
  const ProfileFile profile = lossy_profile(early);
  archive.add("early", early);
  archive.options = {.codec = Codec::kLossy, .profile = &profile, .max_kl = 0.01F};
  archive.add("lossy", branch(early, 100, 10, 2));
  CHECK_FALSE(archive.order({"lossy"}).front().superseded);
  archive.remove("lossy");
  archive.options = {};

  // With no model recorded, other rows may be another model's.
  archive.model = 0;
  CHECK_FALSE(supersedes([](Slot& slot) { slot.model = 2; }));
  (GENERATE(true, false) ? early.state_values : early.window) = 16;
  CHECK_FALSE(supersedes(same));
  CHECK(supersedes([](Slot& slot) { slot.checkpoints = {100}; }));
}

TEST_CASE("of two copies only one is superseded") {
  UsedArchive archive;
  archive.add("a", chat(100, 1));
  archive.add("b", chat(100, 1), {.uses = 1});
  archive.add("c", chat(100, 2), {.idle_s = 2 * kDay});
  CHECK(archive.names() == "(a), c, b");
}

TEST_CASE("uses pass to the next turn, and not to other conversations") {
  UsedArchive archive;
  const Slot first = chat(200, 1);
  archive.add("first", first, {.uses = 5});
  const Slot second = branch(first, 200, 300, 2);
  archive.pack("second", second.bytes());
  CHECK(archive.uses("second") == 5);
  archive.pack("drops the end", branch(second, 480, 50, 3).bytes());
  CHECK(archive.uses("drops the end") == 5);
  const auto use_records = [&] {
    return std::ranges::count(archive.records(), RecordKind::kUse, &RecordHeader::kind);
  };
  const auto before = use_records();
  archive.pack("same prompt", branch(first, 200, 50, 4).bytes());
  archive.pack("same greeting", branch(first, 20, 50, 5).bytes());
  archive.pack("its next turn", branch(branch(first, 20, 50, 5), 70, 9, 6).bytes());
  CHECK(use_records() == before);
}

TEST_CASE("each session's bytes are counted once, whatever it shares") {
  UsedArchive archive;
  Slot slot{.tokens = random_tokens(200, 1), .window = 50, .checkpoints = {30, 40, 180}};
  archive.add("long", slot);
  const auto measure = [&] {
    Archive reading(TestArchive::kPath, archive.files);
    return measure_footprint(reading, reading.sessions());
  };
  const Footprint alone = measure();
  const Footprint::SessionBytes whole = alone.bytes_by_session().front();
  CHECK(whole.stored == whole.own);
  CHECK(whole.stored + kFirstRecordOffset == alone.size_bytes());
  slot.tokens.resize(100);
  slot.checkpoints.clear();
  archive.add("short", slot);
  const Footprint both = measure();
  const std::vector<Footprint::SessionBytes> bytes = both.bytes_by_session();
  CHECK(bytes[0].own < bytes[0].stored * 9 / 10);
  CHECK(bytes[0].stored + bytes[1].own + kFirstRecordOffset == both.size_bytes());
  CHECK(bytes[1].stored + bytes[0].own + kFirstRecordOffset == both.size_bytes());
}

}  // namespace
}  // namespace kvtrie::test
