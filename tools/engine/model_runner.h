#pragma once

// tools/engine runs models, for what an archive alone cannot do: prefilling, generating, measuring
// what the lossy codec did, and training on text.
//
//   engine.h        is a model in llama.cpp, behind an interface that linked/ and server/
//   implement; conversation.h  holds an engine's tokens, and moves their cache in and out;
//   model_runner.h  loads the engine when it is needed, and brings it to the end of a prompt;
//   measuring.h     judges a stored session by the model's predictions after it;
//   training/       fits a profile with the model's help.
//
// Which stored prefix may be restored is not decided here, but in tools/library/prefix_search.h.

#include "tools/engine/conversation.h"
#include "tools/library/repository.h"

namespace kvtrie {

class ServerAccess;

struct RunnerOptions {
  EngineOptions engine;  // The runner fills in the model and the threads.
  CacheOptions cache;
  // This is the most tokens to allow. By default it is the length that the model was trained for.
  std::optional<uint32_t> context_tokens;
  // If this is set, the model runs in the server that it leads to, and not in the linked engine.
  std::function<std::shared_ptr<ServerAccess>(const RunnerOptions&)> server;
};

// The start of a prompt that a stored session supplies.
struct StoredPrefix {
  std::shared_ptr<Archive> archive;
  StoredState stored;
};

// How a prompt got into the engine.
struct Prefill {
  std::string restored_from;  // This is empty if nothing was restored.
  uint32_t restored_tokens = 0;
  uint32_t prefilled_tokens = 0;
  double restore_seconds = 0;
  double prefill_seconds = 0;

  Prefill& operator+=(const Prefill& other);
};

struct Prompt {
  std::span<const Token> tokens;
  size_t most_restored = 0;  // No more of the first tokens than this are restored.
  uint32_t room_after = 0;   // The context must have room for this many more.
  bool records_surprisals = false;
};

class ModelRunner {
 public:
  // The model must outlive the runner. Nothing is loaded yet, so that quick checks can come first.
  ModelRunner(const ModelSpec& model, RunnerOptions options, Runtime& runtime, Notices notices);

  const ModelSpec& model() const { return model_; }
  Runtime& runtime() const { return runtime_; }
  bool uses_server() const { return options_.server != nullptr; }
  // Reads a session that the user named, warning of any doubt. Throws unless the model can continue
  // it.
  StoredState read_named(Archive& archive, const std::string& name) const;

  // These two load the engine if need be, and so does everything below them.
  Engine& engine() { return conversation().engine(); }
  Conversation& conversation();
  // Returns the size that was asked for, or else the model's own, up to `most`.
  uint32_t context_tokens(uint32_t most = kMaxRows);
  // Throws, naming `what`, unless that many tokens fit the context.
  void check_length(size_t tokens, std::string_view what);

  // Returns how many of the prompt's tokens the session can supply.
  uint32_t usable(const StoredState& stored, const Prompt& prompt);
  std::optional<StoredPrefix> find_prefix(Repository& repository, const Prompt& prompt,
                                          TrustPolicy trust);
  // Brings the engine to the end of the prompt, restoring what it can from `prefix`.
  Prefill prefill(const std::optional<StoredPrefix>& prefix, const Prompt& prompt);
  // Brings the engine to the end of the session's tokens, with no rows restored.
  void compute(const StoredState& stored, bool records_surprisals);
  // Commits the engine's state as a session.
  IngestReport store(Repository& repository, const std::string& name, const IngestPolicy& policy);

 private:
  void adopt(const ContextOptions& fixed);
  void append(std::span<const Token> tokens, const char* stage, bool ends_prompt = false);
  void warn_of_doubts(const StoredState& stored, const std::string& owner) const;

  const ModelSpec& model_;
  RunnerOptions options_;
  Runtime& runtime_;
  Notices notices_;
  std::unique_ptr<Engine> engine_;
  std::unique_ptr<Conversation> conversation_;
};

}  // namespace kvtrie
