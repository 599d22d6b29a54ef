#pragma once

#include "format/session/session_writer.h"
#include "tools/cli/flags/model_flags.h"
#include "tools/cli/terminal/json.h"
#include "tools/engine/conversation.h"

namespace kvtrie {

// How a prompt got into the engine.
struct Prefill {
  std::string restored_from;  // empty if nothing was restored
  uint32_t restored_tokens = 0;
  uint32_t prefilled_tokens = 0;
  double restore_seconds = 0;
  double prefill_seconds = 0;

  Prefill& operator+=(const Prefill& other);
  std::string describe() const;
  Json json() const;
};

void warn_recomputed(Context& context, const std::string& name);

// What the commands that run a model share: their flags, the engine, and the way from an archive
// into it and back.
class EngineRun {
 public:
  void declare(Options& options);
  // Only the flags of the model and the engine.
  void declare_engine(Options& options);
  // Only --prompt and --file.
  void declare_text(Options& options, const char* help);
  // Only those of the model and of storing.
  void declare_storing(Options& options);
  void allow_probes() { engine_options_.probed = true; }
  // For a command that may store what it restores.
  void set_stores(bool stores) { stores_ = stores; }
  void keep_whole_window() { engine_options_.full_window = true; }

  // These come in this order, the quick checks before the slow loading.
  // The text of --prompt or --file, if either was given.
  std::optional<std::string> read_prompt() const;
  void identify_model(Context& context, bool required = true);
  // Throws unless the model may continue the session.
  StoredState read_named(Archive& archive, const std::string& name, Context& context) const;
  // Unless it is loaded.
  void load_engine(Context& context);

  // Throws, naming `what`, unless so many tokens fit the context.
  void check_length(size_t tokens, std::string_view what) const;
  // How many of the prompt's first `most` tokens the session can supply.
  uint32_t usable(const StoredState& stored, std::span<const Token> prompt, size_t most) const;
  // The session that supplies the most of the first `most` tokens, if any supplies some.
  std::optional<StoredState> find_prefix(Archive& archive, std::span<const Token> prompt,
                                         size_t most, Context& context);
  // Brings the engine to the end of the prompt, restoring up to `most` tokens from `stored`, with
  // room for `extra` more.
  Prefill prefill(Archive* archive, const std::optional<StoredState>& stored,
                  std::span<const Token> prompt, size_t most, uint32_t extra, Context& context);
  // Brings the engine to the end of the session's tokens, with no rows restored.
  void compute(const StoredState& stored, bool with_surprisals, Context& context);
  // Commits the engine's state as a session. Closes the archive that was being read.
  PackResult store(const std::string& path, const std::string& name, uint64_t& bytes_added,
                   Context& context);

  const ModelFlags& model() const { return model_; }
  const StoreFlags& store_flags() const { return store_; }
  Engine& engine() { return *engine_; }
  Conversation& conversation() { return *conversation_; }
  const ModelIdentity& identity() const { return model_.identity(); }
  const std::optional<std::string>& file() const { return file_; }
  bool has_prompt() const { return prompt_ || file_; }
  bool replaces() const { return store_.replace; }
  // The size that --ctx-size gives, or else the model's, up to `most`.
  uint32_t context_tokens(uint32_t most = kMaxRows) const {
    return context_tokens_.value_or(std::min(engine_->trained_tokens(), most));
  }

 private:
  void append(std::span<const Token> tokens, const char* label, Context& context);

  // Which sessions a search may take.
  struct Trust {
    Origin origin;
    bool lossy;
  };

  std::optional<StoredState> search(Archive& archive, const ModelIdentity& identity, Trust trust,
                                    std::span<const Token> prompt, size_t most, Context& context);

  ModelFlags model_;
  StoreFlags store_;
  EngineOptions engine_options_;
  CacheOptions cache_;
  std::optional<Origin> trust_;
  bool stores_ = false;
  bool no_surprisal_ = false;
  bool passed_over_lossy_ = false;  // a search has
  std::optional<uint32_t> context_tokens_;
  std::optional<std::string> prompt_;
  std::optional<std::string> file_;
  std::unique_ptr<Engine> engine_;
  std::unique_ptr<Conversation> conversation_;
};

}  // namespace kvtrie
