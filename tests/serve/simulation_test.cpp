// The scheduler in seeded simulations, against a server that stalls, fails, sleeps and restarts.

#include <algorithm>
#include <set>

#include "tests/serve/fake_server.h"
#include "tests/support/checks.h"
#include "tools/serve/scheduler/scheduler.h"

namespace kvtrie::test {
namespace {

using namespace std::chrono_literals;
using Kind = SlotRequest::Kind;

class Simulation {
 public:
  struct Outcome {
    uint32_t reused = 0;
    Clock::duration waited{};
    bool has_left = false;
  };
  using OnEnd = std::function<void(Outcome)>;

  Simulation(uint64_t seed, ServerBehaviour behaviour, uint32_t min_chunk)
      : random(seed), server(behaviour, min_chunk) {
    state_.save_idle = std::chrono::milliseconds(random() % 3 * 100);
    post(server.meet({}));
  }

  void after(Clock::duration delay, std::function<void()> work) {
    agenda_.emplace(now_ + delay, std::move(work));
  }
  // Returns a time that is usually short, and with faults now and then a stall.
  Clock::duration lag() {
    return std::chrono::milliseconds(has_faults && random() % 50 == 0 ? 3000 : random() % 8);
  }

  // The client leaves after `patience`.
  void send(FakeServer::Task task, Clock::duration length, Clock::duration patience, OnEnd on_end) {
    const RequestId id = ++last_id_;
    if (server.is_asleep()) post(Slept{.seen_at = now_});
    server.wake();
    const Arrived arrival{
        .id = id, .request = task.request, .signature = server.signature(), .queueing_time = 30ms};
    clients_[id] = {
        .task = std::move(task), .length = length, .arrived_at = now_, .on_end = std::move(on_end)};
    post(arrival);
    after(patience, [this, id] { leave(id); });
  }

  void borrow() { post(Borrow{.tokens = 1000}); }

  void save_all() {
    has_saved_all_ = false;
    post(SaveAll());
    run([&] { return has_saved_all_; });
    REQUIRE(has_saved_all_);
  }

  void restart(bool with_other_model) {
    server.restart(with_other_model);
    queued_.clear();
    std::vector<RequestId> sent;
    for (const auto& [id, client] : clients_) {
      if (client.is_sent) sent.push_back(id);
    }
    for (const RequestId id : sent) finish(id, 0);
  }

  void run(const std::function<bool()>& is_done = [] { return false; }) {
    for (size_t steps = 0; !agenda_.empty() && !is_done(); ++steps) {
      if (steps > 1'000'000) FAIL("it never comes to rest");
      auto next = agenda_.extract(agenda_.begin());
      now_ = next.key();
      next.mapped()();
    }
  }

  // Returns whether the scheduler has stopped, with nothing left.
  bool stop() {
    post(Stopping());
    run();
    return has_stopped_ && (state_.jobs.empty() || state_.is_stale) && clients_.empty();
  }

  bool has_faults = false;
  std::mt19937_64 random;
  FakeServer server;

 private:
  struct Client {
    FakeServer::Task task;
    Clock::duration length{};
    Clock::time_point arrived_at;
    OnEnd on_end;
    bool is_sent = false;
    std::optional<FakeServer::Start> start;
    Outcome outcome;
  };

  bool fails() { return has_faults && random() % 20 == 0; }

  void post(Event event) {
    for (Action& action : step(state_, std::move(event), now_))
      std::visit([this](auto& one) { perform(one); }, action);
    if (state_.wake_at != Clock::time_point::max() && ticks_.insert(state_.wake_at).second)
      agenda_.emplace(state_.wake_at, [this] { post(Tick()); });
  }

  void answer_later(Event event) {
    after(lag(), [this, event = std::move(event)] { post(event); });
  }

  void perform(const Meet& meet) {
    after(lag(),
          [this, meet] { answer_later(fails() || !server.is_idle() ? Met() : server.meet(meet)); });
  }
  void perform(Survey /*survey*/) {
    after(lag(), [this] { answer_later(fails() ? Surveyed() : server.survey()); });
  }
  void perform(const Find& find) {
    answer_later(fails() ? Found{.id = find.id} : server.find(find));
  }
  void perform(Stopped /*stopped*/) { has_stopped_ = true; }
  void perform(SavedAll /*saved*/) { has_saved_all_ = true; }
  template <class Other>
  void perform(const Other& /*other*/) {}

  void perform(const Move& move) {
    if (!moving_.insert(move.slot).second) FAIL("a slot has two moves at once");
    for (const auto& [id, client] : clients_) {
      if (client.is_sent && pins_[id] == move.slot) FAIL("a slot is moved while it runs a request");
    }
    if (move.kind != Move::Kind::kLend) return after(lag(), [this, move] { carry_out(move); });
    server.probe(move.slot);
    loan_ = move;
    after(2s, [this] { end_loan(); });
  }

  void perform(Interrupt /*interrupt*/) {
    after(lag(), [this] { end_loan(); });
  }
  void end_loan() {
    if (const std::optional<Move> move = std::exchange(loan_, std::nullopt)) carry_out(*move);
  }

  // The server puts an action off while its slot is busy.
  void carry_out(const Move& move) {
    if (server.is_busy(move.slot)) return after(10ms, [this, move] { carry_out(move); });
    const bool can_fail = move.kind == Move::Kind::kSave || move.kind == Move::Kind::kRestore;
    const Moved moved =
        can_fail && fails() ? Moved{.slot = move.slot, .content = move.content} : server.move(move);
    after(lag(), [this, moved] {
      moving_.erase(moved.slot);
      post(moved);
    });
  }

  void perform(const Dispatch& dispatch) {
    if (dispatch.is_refused) return after({}, [this, id = dispatch.id] { finish(id, 0); });
    Client& client = clients_.at(dispatch.id);
    if (std::exchange(client.is_sent, true)) FAIL("a request is sent twice");
    if (dispatch.slot && moving_.contains(*dispatch.slot))
      FAIL("a request is sent to a slot that is being moved");
    if (dispatch.pins) pins_[dispatch.id] = client.task.pin = dispatch.slot;
    after(lag(), [this, id = dispatch.id] {
      queued_.push_back(id);
      start_queued();
    });
  }

  void start_queued() {
    std::erase_if(queued_, [&](RequestId id) {
      if (!clients_.contains(id)) return true;
      Client& client = clients_.at(id);
      client.start = server.start(client.task);
      if (!client.start) return false;
      client.outcome = {.reused = client.start->reused, .waited = now_ - client.arrived_at};
      running_[client.start->slot] = id;
      after(client.length, [this, id, slot = client.start->slot] {
        release(id, slot);
        finish(id, fails() ? 500 : 200);
      });
      return true;
    });
  }

  void release(RequestId id, uint32_t slot) {
    if (running_[slot] != id) return;
    running_[slot] = 0;
    server.end(slot);
    start_queued();
  }

  void leave(RequestId id) {
    if (!clients_.contains(id)) return;
    Client& client = clients_.at(id);
    client.outcome.has_left = true;
    if (client.start && !client.task.request->is_resumable)
      after(lag(), [this, id, slot = client.start->slot] { release(id, slot); });
    finish(id, 0);
  }

  void finish(RequestId id, int status) {
    if (!clients_.contains(id)) return;
    const Client client = std::move(clients_.extract(id).mapped());
    Finished end{.id = id, .was_sent = client.is_sent, .status = status};
    if (status == 200) {
      end.counts = {.bytes = 1,
                    .reused_tokens = client.outcome.reused,
                    .generated_tokens = client.task.reply.size() + 1};
    }
    post(end);
    client.on_end(client.outcome);
  }

  SchedulerState state_;
  Clock::time_point now_ = Clock::time_point(1h);
  std::multimap<Clock::time_point, std::function<void()>> agenda_;
  std::set<Clock::time_point> ticks_;
  RequestId last_id_ = 0;
  std::map<RequestId, Client> clients_;
  std::map<RequestId, std::optional<uint32_t>> pins_;
  std::vector<RequestId> queued_;
  std::map<uint32_t, RequestId> running_;
  std::set<uint32_t> moving_;
  std::optional<Move> loan_;
  bool has_stopped_ = false;
  bool has_saved_all_ = false;
};

struct Conversation {
  std::vector<Token> prompt;
  std::vector<Token> reply;

  FakeServer::Task next(std::mt19937_64& random, SlotRequest request = {.kind = Kind::kText}) {
    prompt = next_prompt(prompt, reply, random);
    reply = some_tokens(random() % 50, random);
    (request.kind == Kind::kText ? request.tokens : request.outline) = prompt;
    return {.request = std::make_shared<const SlotRequest>(std::move(request)), .reply = reply};
  }
};

FakeServer::Task odd_task(Conversation& conversation, const ServerBehaviour& behaviour,
                          std::mt19937_64& random, KeyTag key_tag = 0, bool may_be_stored = true) {
  const uint64_t kind = random() % 10;
  SlotRequest request{.kind = kind == 0   ? Kind::kOther
                              : kind == 1 ? Kind::kOpaque
                                          : Kind::kText,
                      .may_be_stored = may_be_stored,
                      .key_tag = key_tag,
                      .has_prompt = key_tag != 0,
                      .is_messages = random() % 5 == 0,
                      .is_resumable = random() % 5 == 0};
  if (request.kind != Kind::kOther && random() % 10 == 0) request.slot = random() % behaviour.slots;
  FakeServer::Task task = conversation.next(random, request);
  task.pin = request.slot;
  task.adapter = behaviour.has_adapters && request.kind != Kind::kText ? 1 : 0;
  return task;
}

TEST_CASE("whatever the server and the clients do, all are served, and no rows are mixed up",
          "[stress]") {
  int restores = 0;
  int loans = 0;
  for (size_t seed = 0; seed < sweep(1000, 10000); ++seed) {
    INFO("seed " << seed);
    std::mt19937_64 random(seed);
    const ServerBehaviour behaviour = random_behaviour(random);
    Simulation world(seed, behaviour, random() % 2 * 32);
    world.has_faults = true;
    std::vector<Conversation> conversations(1 + random() % 6);
    const std::function<void(size_t, int)> talk = [&](size_t client, int turns) {
      if (turns == 0) return;
      const bool leaves = random() % 10 == 0;
      world.send(odd_task(conversations[client], behaviour, random),
                 std::chrono::milliseconds(random() % 300),
                 leaves ? Clock::duration(std::chrono::milliseconds(random() % 100)) : 1h,
                 [&, client, turns, leaves](Simulation::Outcome outcome) {
                   // A client that gives up after an hour would never have been served.
                   if (outcome.has_left && !leaves) FAIL("a request is never sent");
                   world.after(std::chrono::milliseconds(random() % 400),
                               [&, client, turns] { talk(client, turns - 1); });
                 });
    };
    for (size_t client = 0; client < conversations.size(); ++client) talk(client, 8);
    for (int accident = 0; accident < 3; ++accident) {
      world.after(std::chrono::milliseconds(random() % 5000), [&] {
        const uint64_t kind = random() % 4;
        if (kind <= 1) world.restart(kind == 1);
        if (kind == 2 && world.server.is_idle()) world.server.sleep();
        if (kind == 3) world.server.evict(random);
      });
    }
    for (int wish = 0; wish < 10; ++wish)
      world.after(std::chrono::milliseconds(random() % 5000), [&] { world.borrow(); });
    world.run();
    REQUIRE(world.stop());
    REQUIRE(world.server.starts_beside_probes == 0);
    loans += world.server.loans;
    REQUIRE(world.server.wrong_replies == 0);
    REQUIRE(world.server.wrong_sessions == 0);
    restores += world.server.restores;
  }
  CHECK(restores > 1000);
  CHECK(loans > 500);
}

TEST_CASE("no key reuses another's rows, and no private request is saved", "[stress]") {
  uint64_t reused = 0;
  for (size_t seed = 0; seed < sweep(1000, 10000); ++seed) {
    INFO("seed " << seed);
    std::mt19937_64 random(seed);
    const ServerBehaviour behaviour = random_behaviour(random);
    Simulation world(seed, behaviour, 0);
    const bool isolates = seed % 2 == 0;
    world.has_faults = true;
    world.server.has_own_cache = !isolates;
    std::vector<Conversation> conversations(2 + random() % 4);
    const std::function<void(size_t, int)> talk = [&](size_t client, int turns) {
      if (turns == 0) return;
      const bool leaves = random() % 10 == 0;
      world.send(odd_task(conversations[client], behaviour, random, isolates ? 1 + client % 3 : 0,
                          random() % 4 != 0),
                 std::chrono::milliseconds(random() % 300),
                 leaves ? Clock::duration(std::chrono::milliseconds(random() % 100)) : 1h,
                 [&, client, turns, leaves](Simulation::Outcome outcome) {
                   if (outcome.has_left && !leaves) FAIL("a request is never sent");
                   reused += isolates ? outcome.reused : 0;
                   world.after(std::chrono::milliseconds(random() % 400),
                               [&, client, turns] { talk(client, turns - 1); });
                 });
    };
    for (size_t client = 0; client < conversations.size(); ++client) talk(client, 8);
    world.run();
    REQUIRE(world.stop());
    REQUIRE(world.server.replies_from_other_keys == 0);
    REQUIRE(world.server.private_sessions == 0);
  }
  CHECK(reused > 100'000);
}

TEST_CASE("once all is saved, a server can be unloaded with no loss") {
  for (size_t seed = 0; seed < 200; ++seed) {
    INFO("seed " << seed);
    std::mt19937_64 random(seed);
    ServerBehaviour behaviour = random_behaviour(random);
    behaviour.saves_checkpoints = true;
    Simulation world(seed, behaviour, 0);
    FakeServer::Task task = Conversation().next(random);
    SlotRequest request = *task.request;
    for (size_t held = 0; held < 1000;) {
      std::optional<uint32_t> reused;
      world.send(task, 100ms, 1h, [&](Simulation::Outcome outcome) { reused = outcome.reused; });
      world.run([&] { return reused.has_value(); });
      REQUIRE(reused == held);
      world.save_all();
      world.restart(false);
      request.tokens.insert(request.tokens.end(), task.reply.begin(), task.reply.end());
      held = request.tokens.size();
      std::ranges::copy(some_tokens(200, random), std::back_inserter(request.tokens));
      task.request = std::make_shared<const SlotRequest>(request);
    }
  }
}

TEST_CASE("no request reuses much less than it does with no proxy", "[stress]") {
  uint64_t ours = 0;
  uint64_t theirs = 0;
  for (size_t seed = 0; seed < sweep(1000, 10000); ++seed) {
    std::mt19937_64 random(seed);
    ServerBehaviour behaviour = random_behaviour(random);
    behaviour.saves_checkpoints = behaviour.pins_messages = true;
    const uint32_t min_chunk = random() % 2 * 32;
    behaviour.min_chunk = min_chunk;
    Simulation world(seed, behaviour, min_chunk);
    behaviour.empties_idle_slots = behaviour.slots > 1 && random() % 2 == 0;
    FakeServer bare(behaviour, min_chunk);
    std::vector<Conversation> conversations(1 + random() % 6);
    for (int turn = 0; turn < 30; ++turn) {
      INFO("seed " << seed << ", turn " << turn);
      const FakeServer::Task task = conversations[random() % conversations.size()].next(random);
      const FakeServer::Start alone = bare.start(task).value();
      bare.end(alone.slot);
      std::optional<uint32_t> reused;
      world.send(task, 100ms, 1h, [&](Simulation::Outcome outcome) { reused = outcome.reused; });
      // Some turns follow at once, and others after the idle saves, and after a loan to the
      // trainer.
      if (seed % 2 == 0) world.borrow();
      world.run([&, pauses = random() % 3 == 0] { return reused && !pauses; });
      REQUIRE(reused.value() + kMinGainTokens >= alone.reused);
      ours += *reused;
      theirs += alone.reused;
    }
  }
  CHECK(ours > theirs);
}

TEST_CASE("a request for which a slot is free does not wait for another's reply", "[stress]") {
  for (size_t seed = 0; seed < sweep(1000, 10000); ++seed) {
    INFO("seed " << seed);
    std::mt19937_64 random(seed);
    ServerBehaviour behaviour = random_behaviour(random);
    behaviour.slots = 4;
    behaviour.shows_slots = true;
    Simulation world(seed, behaviour, 0);
    std::vector<Conversation> conversations(3);
    const auto ignore = [](Simulation::Outcome) {};
    // Two odd requests run for a minute, unless their clients leave and the server goes on alone.
    for (size_t client = 0; client < 2; ++client) {
      world.after(std::chrono::milliseconds(random() % 100), [&, client] {
        world.send(odd_task(conversations[client], behaviour, random), 1min,
                   random() % 2 == 0 ? 500ms : 1h, ignore);
      });
    }
    Clock::duration longest{};
    for (int turn = 1; turn <= 5; ++turn) {
      world.after(turn * 2s, [&] {
        world.send(conversations[2].next(random), 100ms, 1h, [&](Simulation::Outcome outcome) {
          longest = std::max(longest, outcome.waited);
        });
      });
    }
    world.run();
    REQUIRE(longest < 1s);
  }
}

TEST_CASE("rows from the server's own cache are not taken for shifted ones, if it shifts none") {
  std::mt19937_64 random(1);
  const auto request = std::make_shared<const SlotRequest>(
      SlotRequest{.kind = Kind::kText, .tokens = some_tokens(500, random)});
  for (const std::optional<uint32_t> min_chunk :
       {std::optional(0U), std::optional(64U), std::optional<uint32_t>()}) {
    SlotContent content;
    content.record(request, 200, {.reused_tokens = 499},
                   {.context_tokens = 1000, .min_chunk = min_chunk});
    CHECK(content.has_other_rows);
    CHECK(content.may_be_shifted == (min_chunk != 0U));
  }
}

TEST_CASE("a restore that was slow once is passed up with a note, and is soon tried again") {
  SchedulerState state{.prefill_token_seconds = 1e-3,
                       .restore_byte_seconds = {{Codec::kExact, 1e-6}}};
  const Clock::time_point now(1h);
  step(state, Met{.signature = "a", .server = ServerBehaviour{.context_tokens = 1 << 16}}, now);
  std::mt19937_64 random(1);
  RequestId id = 0;
  for (bool restores = false; !restores;) {
    REQUIRE(++id < 10);
    const SlotRequest request{.kind = Kind::kText, .tokens = some_tokens(1000, random)};
    step(state,
         Arrived{
             .id = id, .request = std::make_shared<const SlotRequest>(request), .signature = "a"},
         now);
    const std::vector<Action> actions = step(
        state,
        Found{.id = id, .offer = Offer{.session = "s", .tokens = 900, .file_bytes = 5'000'000}},
        now);
    restores = std::holds_alternative<Move>(actions.at(0));
    CHECK((restores || std::get<Log>(actions[0]).line.starts_with("'s' is not restored")));
    step(state, Finished{.id = id, .status = 400}, now);
  }
  CHECK(id > 1);
}

}  // namespace
}  // namespace kvtrie::test
