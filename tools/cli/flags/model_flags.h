#pragma once

#include "tools/cli/flags/coding_flags.h"
#include "tools/formats/import.h"
#include "tools/library/model_hints.h"

namespace kvtrie {

// The flags that say which model a cache belongs to.
class ModelFlags {
 public:
  void declare(Options& options);
  // Reads the model and adapters, if given, and offers the model to the workers.
  void load(Context& context);

  // The same flags for other files. `settings` are any more that change a cache.
  ModelFlags with_files(std::string model, std::vector<Adapter> adapters,
                        std::vector<std::string> settings) const;
  // The adapters and RoPE flags, as llama.cpp takes them.
  std::vector<std::string> arguments() const;

  const std::optional<std::string>& model() const { return model_; }
  const std::vector<Adapter>& adapters() const { return adapters_; }
  const RopeOptions& rope() const { return rope_; }
  const ModelIdentity& identity() const { return identity_; }

  // Throws if no engine here can run the model.
  void require_gguf() const;
  ModelHints hints() const;
  // Of its sliding-window layers, or 0.
  uint32_t window() const;

  // Overwrites what the flags tell.
  void apply_to(ModelIdentity& identity) const;
  // Throws if the session is recorded as another model's.
  void check_same(const SessionInfo& info) const;
  // Throws, naming `owner`, if the model or the flags contradict the state.
  void check_fit(const LlamaState& state, std::string_view owner) const;
  void check_fit(const CacheLayout& layout, std::string_view owner) const;
  // Its tokens too.
  void check_fit(const Import& import, std::string_view owner) const;
  void check_tokens(std::span<const Token> tokens, std::string_view owner) const;

 private:
  std::unique_ptr<const ModelWeights> open_weights() const;

  std::optional<std::string> model_;
  std::vector<Adapter> adapters_;
  RopeOptions rope_;
  std::vector<std::string> other_settings_;
  bool any_shape_ = false;
  ModelIdentity identity_;
  std::optional<GgufModel> gguf_;
};

// The flags of the commands that store sessions.
struct StoreFlags {
  bool replace = false;
  std::map<std::string, std::string> labels;
  CodingFlags coding;

  void declare(Options& options);
};

void declare_trust(Options& options, std::optional<Origin>& trust, const char* help);
void declare_labels(Options& options, std::map<std::string, std::string>& labels);

}  // namespace kvtrie
