#pragma once

// A made-up llama-server with an archive beside it, for testing the scheduler. It chooses slots and
// reuses tokens by the rules of the real one, and knows what computed each state's rows.

#include <map>
#include <random>

#include "tools/serve/scheduler/messages.h"

namespace kvtrie::test {

struct FakeState {
  std::vector<Token> tokens;
  std::vector<uint32_t> checkpoints;
  int weights = 0;  // This names the model and adapters that computed the rows.
  KeyTag key_tag = 0;
  bool is_private = false;
};

class FakeServer {
 public:
  // With `min_chunk` it reuses runs of tokens, as with --cache-reuse.
  FakeServer(ServerBehaviour behaviour, uint32_t min_chunk = 0)
      : behaviour_(behaviour), min_chunk_(min_chunk), slots_(behaviour.slots) {}

  struct Task {
    std::shared_ptr<const SlotRequest> request;
    std::optional<uint32_t> pin;
    std::vector<Token> reply;
    int adapter = 0;
  };
  struct Start {
    uint32_t slot = 0;
    uint32_t reused = 0;
  };
  // Returns nothing if the task has to wait for a slot.
  std::optional<Start> start(const Task& task);
  void end(uint32_t slot) { slots_[slot].is_busy = false; }
  bool is_busy(uint32_t slot) const { return slots_[slot].is_busy; }
  bool is_idle() const;

  void sleep();
  bool is_asleep() const { return is_asleep_; }
  void wake() { is_asleep_ = false; }
  void restart(bool with_other_model);
  std::string signature() const { return std::to_string(process_); }

  // These do what a backend does. `move` needs an idle slot.
  Met meet(const Meet& meet);
  Surveyed survey() const;
  Found find(const Find& find) const;
  Moved move(const Move& move);
  // Fills an idle slot with the rows of a probe. The move that has lent it erases them.
  void probe(uint32_t slot);
  void evict(std::mt19937_64& random);

  // These count the replies and the sessions that came from the rows of other weights.
  int wrong_replies = 0;
  int wrong_sessions = 0;
  int restores = 0;
  // These count the replies that reused another key's rows, and the saves of requests that were not
  // to be stored.
  int replies_from_other_keys = 0;
  int private_sessions = 0;
  bool has_own_cache = true;
  // These count the loans, and the requests that began while a slot held the rows of a probe.
  int loans = 0;
  int starts_beside_probes = 0;

 private:
  struct Slot {
    FakeState state;
    bool is_busy = false;
    int64_t task = -1;
  };

  std::optional<uint32_t> select(const Task& task, bool& updates_cache) const;
  void remember(const FakeState& state);
  void recall(FakeState& state, const Task& task);
  uint32_t prefix_of(const FakeState& state, std::span<const Token> prompt) const;
  void empty_idle_slots();
  void save(const Move& move, Moved& moved);
  void restore(const Move& move, Moved& moved);

  ServerBehaviour behaviour_;
  uint32_t min_chunk_;
  std::vector<Slot> slots_;
  std::vector<FakeState> memory_;  // This is the server's own cache.
  bool is_asleep_ = false;
  bool has_run_private_ = false;
  int process_ = 1;
  int met_process_ = 0;
  int model_ = 0;
  int met_model_ = 0;
  int64_t tasks_ = 0;
  struct Stored {
    int model = 0;
    FakeState state;
  };
  std::map<std::string, Stored> archive_;
  size_t saves_ = 0;
};

// Clients' conversations begin with one of two system prompts. Returns the next prompt of one: it
// goes on, is retried, edited or trimmed, or begins anew.
std::vector<Token> next_prompt(const std::vector<Token>& prompt, const std::vector<Token>& reply,
                               std::mt19937_64& random);
std::vector<Token> some_tokens(size_t count, std::mt19937_64& random);
ServerBehaviour random_behaviour(std::mt19937_64& random);

}  // namespace kvtrie::test
