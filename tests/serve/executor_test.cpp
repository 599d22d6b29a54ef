// The executor with real threads, which `./run sanitize` also runs under TSan.

#include "tools/serve/executor.h"

#include "tests/serve/fake_server.h"
#include "tests/support/checks.h"

namespace kvtrie::test {
namespace {

using namespace std::chrono_literals;

class FakeBackend final : public Backend {
 public:
  explicit FakeBackend(ServerBehaviour behaviour) : server_(behaviour) {}

  // Runs `work` on the server once it is ready for that, and until then lets other threads on.
  template <class Work>
  auto when_ready(const Work& work) {
    for (;; std::this_thread::sleep_for(100us)) {
      const std::scoped_lock lock(mutex_);
      if (auto result = work(server_)) return *result;
    }
  }
  template <class Work>
  auto now(const Work& work) {
    const std::scoped_lock lock(mutex_);
    return work(server_);
  }

  Met meet(const Meet& meet, const Abandoned& /*is_abandoned*/) override {
    return now([&](FakeServer& server) { return server.meet(meet); });
  }
  Surveyed survey(const Abandoned& /*is_abandoned*/) override {
    return now([](FakeServer& server) { return server.survey(); });
  }
  Found find(const Find& find) override {
    return now([&](FakeServer& server) { return server.find(find); });
  }
  Moved move(const Move& move, const Abandoned& is_abandoned,
             const Abandoned& /*is_interrupted*/) override {
    return when_ready([&](FakeServer& server) -> std::optional<Moved> {
      if (hangs && is_abandoned()) return Moved{.slot = move.slot, .content = move.content};
      if (hangs || server.is_busy(move.slot)) return std::nullopt;
      return server.move(move);
    });
  }
  void note_use(const std::string& /*session*/) override {}
  bool is_responsive() override { return !hangs; }

  std::atomic<bool> hangs = false;

 private:
  std::mutex mutex_;
  FakeServer server_;
};

Counters quiet_counters() {
  return {[](std::string_view) {}, [](std::string_view) {},
          [](Remedy) { return std::string_view(); }};
}

// Returns how many tokens the server reused.
uint32_t ask(Executor& executor, FakeBackend& backend, const std::vector<Token>& prompt,
             SlotRequest::Kind kind = SlotRequest::Kind::kText,
             const Abandoned& is_abandoned = {}) {
  SlotRequest request{.kind = kind};
  (kind == SlotRequest::Kind::kText ? request.tokens : request.outline) = prompt;
  FakeServer::Task task{.request = std::make_shared<const SlotRequest>(request)};
  const Dispatch dispatch =
      executor.admit({.request = task.request,
                      .signature = backend.now(std::mem_fn(&FakeServer::signature)),
                      .queueing_time = 1ms},
                     is_abandoned);
  if (dispatch.pins) task.pin = dispatch.slot;
  const FakeServer::Start start =
      backend.when_ready([&](FakeServer& server) { return server.start(task); });
  std::this_thread::yield();
  backend.now([&](FakeServer& server) { server.end(start.slot); });
  executor.post(Finished{.id = dispatch.id,
                         .status = 200,
                         .counts = {.reused_tokens = start.reused, .generated_tokens = 1}});
  return start.reused;
}

TEST_CASE("clients on many threads are all served, and their slots are saved", "[threads]") {
  for (size_t seed = 0; seed < sweep(12, 200); ++seed) {
    INFO("seed " << seed);
    std::mt19937_64 random(seed);
    FakeBackend backend(random_behaviour(random));
    Counters counters = quiet_counters();
    Executor executor(backend, {.save_idle = 1ms}, counters);
    std::atomic<uint64_t> reused = 0;
    std::vector<std::jthread> clients(6);
    for (std::jthread& client : clients) {
      client = std::jthread([&, own = std::mt19937_64(random())]() mutable {
        std::vector<Token> prompt;
        for (int turn = 0; turn < 10; ++turn) {
          prompt = next_prompt(prompt, {}, own);
          reused += ask(executor, backend, prompt,
                        own() % 10 == 0 ? SlotRequest::Kind::kOpaque : SlotRequest::Kind::kText);
        }
      });
    }
    clients.clear();
    REQUIRE(executor.stop());
    REQUIRE(reused > 0);
  }
}

TEST_CASE("a hung server holds neither a client that leaves nor the end", "[threads]") {
  FakeBackend backend({.context_tokens = 1 << 16});
  Counters counters = quiet_counters();
  Executor executor(backend, {.save_idle = 1h}, counters);
  std::mt19937_64 random(1);
  ask(executor, backend, some_tokens(100, random));
  backend.hangs = true;
  CHECK(error_of([&] {
          ask(executor, backend, some_tokens(100, random), SlotRequest::Kind::kText,
              [] { return true; });
        }) == ErrorKind::kInterrupted);
  CHECK_FALSE(executor.stop());
}

}  // namespace
}  // namespace kvtrie::test
