#pragma once

// training/ lets `serve --codec lossy` do without a profile. Until there is one, sessions are
// stored exactly. Then:
//
//   1. training_need.h says that there are enough rows to train on, and to repay a profile.
//   2. The trainer runs tools/engine/training/probe_training.h on them. Its engine works in a slot
//      that the scheduler lends while the server is idle, and its own work pauses while any request
//      runs. training_progress.h keeps what is done.
//   3. It measures a sample of the sessions at the user's setting.
//   4. The archivist stores the profile, and its converter makes the sessions lossy.
//
// If any step fails, the sessions stay exact, and one line says why.

#include "tools/engine/training/llama_model.h"
#include "tools/engine/training/probe_training.h"
#include "tools/serve/executor.h"
#include "tools/serve/llama/llama_backend.h"
#include "tools/serve/training/training_need.h"
#include "tools/serve/training/training_progress.h"

namespace kvtrie {

struct TrainingOptions {
  std::optional<size_t> asked_tokens;
  bool has_other_models = false;  // Their trainers may be using the same archive.
};

class Trainer {
 public:
  struct Parts {
    Executor& executor;
    LlamaBackend& backend;
    SlotStore store;
    DiskBudget& budget;
    // No training begins while this is set, since sessions are about to be forgotten.
    const std::atomic<bool>& is_held;
  };

  // The codec of the options must be lossy. This starts a thread, which ends with the object.
  Trainer(StoreOptions options, const TrainingOptions& training, const Parts& parts);
  ~Trainer() { begin_to_stop(); }
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  // This does not wait.
  void begin_to_stop() { is_stopping_ = true; }

 private:
  void run();
  void attend(const ServerTraits& server);
  TrainingFacts facts_of(Archive& archive, const Section& rows, std::span<const Passage> passages,
                         const std::optional<Profile>& known);
  // Tells of the need, and arranges the next look at the archive. Returns false if there will never
  // be room.
  bool announce(const TrainingNeed& need, const TrainingFacts& facts);
  void train(const ServedModel& model, std::span<const Passage> passages, ProbeTraining& training,
             Runtime& runtime, bool has_profile);
  // Throws if the sample misses the setting.
  void require_fit(const SampleCheck& check) const;
  void approve(Approval approval);
  // Both throw once the proxy is stopping, or a compaction has replaced the file that is being
  // read, which would otherwise keep its space.
  void check_stopping() const;
  void wait_until_quiet() const;
  void put_off(const std::exception& error);

  StoreOptions options_;
  TrainingOptions training_;
  Parts parts_;
  std::atomic<bool> is_stopping_ = false;
  std::unique_ptr<TrainingProgress> progress_;  // This is set once the model is known.
  std::optional<FileStatus> read_file_;

  // These belong to the thread, and concern the current model.
  struct State {
    ModelIdentity model;
    // The archive is looked at again once this many tokens have been stored, and not before that
    // time.
    uint64_t due_tokens = 0;
    Clock::time_point due_at;
    Clock::duration retry_delay{};
    size_t tokens = 0;  // There were this many to train on at the last look.
    uint64_t token_bytes = 0;
    bool is_approved = false;
    bool has_told_of_waiting = false;
  };
  State state_;
  std::jthread thread_;
};

}  // namespace kvtrie
