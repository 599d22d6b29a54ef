// Every writing command, with a fault at each of its I/O calls.

#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_adapters.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "tests/support/checks.h"
#include "tests/support/slots.h"
#include "tests/support/test_archive.h"
#include "tools/cli/cli.h"

namespace kvtrie::test {
namespace {

using Arguments = std::vector<std::string>;
constexpr const char* kArchive = TestArchive::kPath;

struct Outcome {
  int status = 0;
  std::string errors;
};

Outcome run(MemoryFiles& files, Arguments arguments,
            const std::atomic<bool>* interrupted = nullptr) {
  arguments.insert(arguments.end(), {"--quiet", "--threads", "1"});
  Outcome outcome;
  outcome.status =
      run_cli(arguments, {.files = files,
                          .out = [](std::string_view) {},
                          .err = [&](std::string_view text) { outcome.errors += text; },
                          .interrupted = interrupted});
  return outcome;
}

// All that users can see: each plain file, and each session of each archive with its labels. An
// archive with no sessions is as good as none.
std::map<std::string, Digest> state_of(MemoryFiles& files) {
  std::map<std::string, Digest> state;
  Runtime runtime;
  for (const std::string& path : files.names()) {
    if (!has_archive_magic(MemorySource(files.get(path)))) {
      state[path] = digest_of(files.get(path));
      continue;
    }
    Archive archive(path, files);
    archive.check_index();
    if (archive.health().commits_lost || archive.health().index_rebuilt)
      FAIL(path << " needs repair");
    for (const SessionEntry& entry : archive.sessions()) {
      const Session session = archive.read_session(entry);
      SessionReader(archive, runtime).verify(session);
      state[fmt::format("{}:{}:{}", path, entry.name, session.info.labels.size())] =
          session.info.digest;
    }
  }
  return state;
}

MemoryFiles starting_files() {
  MemoryFiles files;
  Slot slot{.tokens = random_tokens(10, 1), .layers = 1, .width = 16, .echoes = true};
  Bytes profile(1 << 16);
  MemorySink sink(profile);
  profile.resize(echo_profile(slot).write(sink));
  files.put("/memory/profile", profile);
  files.put("/memory/a", slot.bytes());
  slot.tokens = random_tokens(20, 1);
  files.put("/memory/longer", slot.bytes());
  slot.jitter = 1;
  files.put("/memory/near", slot.bytes());
  slot.jitter = 0;
  slot.tokens = branch_of(slot.tokens, 5, 1100, 2);  // three segments
  files.put("/memory/branch", slot.bytes());
  files.put("/memory/b", random_bytes(3000, 3));
  files.put("/memory/c", random_bytes(100, 4));
  // Once it is removed, this leaves whole sectors to be punched.
  files.put("/memory/large", random_bytes(13000, 5));
  REQUIRE(run(files, {"pack", kArchive, "/memory/a", "/memory/b", "/memory/c", "/memory/longer"})
              .status == 0);
  REQUIRE(run(files, {"pack", kArchive, "/memory/large"}).status == 0);
  REQUIRE(run(files, {"remove", kArchive, "c", "large"}).status == 0);
  return files;
}

std::vector<Arguments> writing_commands() {
  return {{"pack", "/memory/new", "/memory/a", "/memory/b"},
          {"pack", kArchive, "/memory/branch", "/memory/c"},
          {"pack", kArchive, "/memory/longer", "--name", "a", "--replace"},
          {"pack", kArchive, "/memory/near", "/memory/branch", "--profile", "/memory/profile"},
          {"label", kArchive, "a", "b", "--meta", "k=v"},
          {"remove", kArchive, "a", "b"},
          {"compact", kArchive},
          {"compact", kArchive, "--max-size", "12000"},
          {"compact", kArchive, "--in-place"},
          {"compact", kArchive, "--in-place", "--max-size", "31000"},
          {"compact", kArchive, "--profile", "/memory/profile"},
          {"copy", kArchive, "a", "-o", "/memory/new"},
          {"repair", kArchive, "-o", "/memory/new"},
          {"unpack", kArchive, "longer", "-o", "/memory/new"}};
}

TEST_CASE("a failed call leaves the old state or the new, an error, and no stray file",
          "[stress]") {
  const Arguments command = GENERATE(from_range(writing_commands()));
  const Fault fault = GENERATE(Fault::kOnce, Fault::kForGood, Fault::kDiskFull);
  MemoryFiles start = starting_files();
  MemoryFiles end = start;
  REQUIRE(run(end, command).status == 0);
  const auto before = state_of(start);
  const auto after = state_of(end);
  size_t failures = 0;
  for (size_t call = 0;; ++call) {
    INFO(command[0] << " " << command.back() << ", fault " << static_cast<int>(fault) << " at call "
                    << call);
    MemoryFiles files = start;
    files.fail_at(call, fault);
    const Outcome outcome = run(files, command);
    if (!files.has_failed()) break;
    files.stop_failing();
    const auto state = state_of(files);
    if (outcome.status == 0) {
      REQUIRE(fault == Fault::kDiskFull);  // it needed no more space
      REQUIRE((state == after));
      continue;
    }
    ++failures;
    REQUIRE(outcome.status == 1);
    REQUIRE(outcome.errors.find("/memory/") != std::string::npos);
    REQUIRE((state == before || state == after));
    // Where the disk still works, an append is undone to the byte.
    if (fault != Fault::kForGood && command[0] != "compact")
      REQUIRE((files.get(kArchive) == start.get(kArchive)));
    if (state == before) {
      REQUIRE(run(files, command).status == 0);
      REQUIRE((state_of(files) == after));
    }
  }
  CHECK(failures > 3);
}

TEST_CASE("a power cut at any call, and another during recovery, loses no acknowledged commit",
          "[stress]") {
  // Unpacked files are not synced, since the archive still has them.
  const Arguments command = GENERATE(filter(
      [](const Arguments& words) { return words[0] != "unpack"; }, from_range(writing_commands())));
  MemoryFiles start = starting_files();
  MemoryFiles end = start;
  REQUIRE(run(end, command).status == 0);
  const auto before = state_of(start);
  const auto after = state_of(end);
  std::mt19937_64 random(1);
  for (size_t call = 0, finished = 0; finished == 0; ++call) {
    for (size_t trial = 0; trial < sweep(2, 60); ++trial) {
      INFO(command[0] << " " << command.back() << ", call " << call << ", trial " << trial);
      MemoryFiles files = start;
      // A failed sync before the cut must not be taken for a good one.
      files.fail_at(call, trial % 3 == 2 ? Fault::kOnce : Fault::kForGood);
      const bool acknowledged = run(files, command).status == 0;
      finished += acknowledged ? 1 : 0;
      // A kill keeps the page cache, and the power may fail only during the next command.
      if (trial % 2 == 0) files.cut_power(random);
      files.fail_at(random() % 80, Fault::kForGood);
      const bool recovered =
          run(files, {"pack", kArchive, "/memory/c", "--name", "next"}).status == 0;
      files.cut_power(random);
      auto state = state_of(files);
      const bool has_next = state.erase(std::string(kArchive) + ":next:0") != 0;
      REQUIRE((has_next || !recovered));
      REQUIRE((state == after || (state == before && !acknowledged)));
      REQUIRE(run(files, {"pack", kArchive, "/memory/c", "--name", "last"}).status == 0);
    }
  }
}

TEST_CASE("--remove-source never leaves a file in neither place", "[stress]") {
  const MemoryFiles start = starting_files();
  std::mt19937_64 random(2);
  for (size_t call = 0, status = 1; status != 0; ++call) {
    TestArchive archive{.files = start};
    archive.files.fail_at(call, Fault::kForGood);
    status = static_cast<size_t>(
        run(archive.files, {"pack", kArchive, "/memory/c", "--remove-source"}).status);
    archive.files.stop_failing();
    const bool source_is_there = archive.files.status("/memory/c").has_value();
    REQUIRE((status != 0 || !source_is_there));
    archive.files.cut_power(random);
    REQUIRE((source_is_there || archive.try_unpack("c") == start.get("/memory/c")));
  }
}

TEST_CASE("at every moment of a write, a reader sees one whole version", "[stress]") {
  const Arguments command = GENERATE(from_range(writing_commands()));
  MemoryFiles files = starting_files();
  const auto before = state_of(files);
  Archive early(kArchive, files);
  std::vector<std::map<std::string, Digest>> seen;
  files.before_each_call([&](std::string_view) { seen.push_back(state_of(files)); });
  REQUIRE(run(files, command).status == 0);
  files.before_each_call({});
  const auto after = state_of(files);
  const auto first_new =
      std::ranges::find_if(seen, [&](const auto& state) { return state != before; });
  CHECK(std::all_of(first_new, seen.end(), [&](const auto& state) { return state == after; }));
  // One that began earlier keeps its version, even of a file that compaction replaced. Only freeing
  // in place can take a session from it.
  if (command.size() > 3 && command[2] == "--in-place") return;
  Runtime runtime;
  CHECK(SessionReader(early, runtime)
            .equals(early.read_session(early.require_session("a")),
                    MemorySource(files.get("/memory/a"))));
}

TEST_CASE("an input that changes at any moment of its packing is refused", "[stress]") {
  const MemoryFiles start = starting_files();
  const bool shrinks = GENERATE(false, true);
  Bytes changed = start.get("/memory/branch");
  changed.back() ^= 1;
  changed.resize(shrinks ? 5000 : changed.size());
  size_t refusals = 0;
  for (size_t call = 0, calls = 1; call < calls; ++call) {
    TestArchive archive{.files = start};
    calls = 0;
    archive.files.before_each_call([&](std::string_view) {
      if (calls++ == call) archive.files.put("/memory/branch", changed);
    });
    const Outcome outcome = run(archive.files, {"pack", kArchive, "/memory/branch"});
    archive.files.before_each_call({});
    if (outcome.status == 0) {
      const Bytes packed = archive.unpack("branch");
      REQUIRE((packed == changed || packed == start.get("/memory/branch")));
    } else {
      ++refusals;
      REQUIRE(outcome.status == 1);
      REQUIRE(outcome.errors.find("/memory/branch changed") != std::string::npos);
      REQUIRE((archive.bytes() == start.get(kArchive)));
    }
  }
  CHECK(refusals > 10);
}

TEST_CASE("an interrupted command undoes its work") {
  MemoryFiles files = starting_files();
  const MemoryFiles start = files;
  std::atomic<bool> interrupted = false;
  size_t writes = 0;
  files.before_each_call([&](std::string_view call) {
    interrupted = interrupted || (call == "write" && ++writes == 5);
  });
  CHECK(run(files, {"pack", kArchive, "/memory/branch"}, &interrupted).status == 130);
  CHECK(run(files, {"compact", kArchive}, &interrupted).status == 130);
  CHECK(files.names() == start.names());
  CHECK((files.get(kArchive) == start.get(kArchive)));
}

TEST_CASE("compaction without room says how much it needs") {
  MemoryFiles files = starting_files();
  files.set_free_bytes(100);
  const Outcome outcome = run(files, {"compact", kArchive});
  CHECK(outcome.status == 1);
  CHECK(outcome.errors.find(" kB of free space, and there is 100 B") != std::string::npos);
}

}  // namespace
}  // namespace kvtrie::test
