#pragma once

#include "tools/cli/command.h"

namespace kvtrie {

void declare_rope(Options& options, RopeOptions& rope);

// The flags that say which model a cache belongs to.
class ModelFlags {
 public:
  void declare(Options& options);
  // A command that only reads text takes just --model, for its vocabulary.
  void declare_reader(Options& options);
  // Reads the model and its adapters, if they are given, and offers the model to the codecs.
  const ModelSpec& load(Context& context);

  bool is_given() const { return settings_.path.has_value(); }
  ModelSettings& settings() { return settings_; }
  const ModelSettings& settings() const { return settings_; }
  const ModelSpec& spec() const { return spec_; }
  // Returns the adapters and RoPE flags as llama.cpp takes them.
  std::vector<std::string> arguments() const;

 private:
  ModelSettings settings_;
  ModelSpec spec_;
};

}  // namespace kvtrie
