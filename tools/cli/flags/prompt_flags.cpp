#include "tools/cli/flags/prompt_flags.h"

#include "tools/engine/measuring.h"

namespace kvtrie {

void TextFlags::declare(Options& options, const char* help) {
  options.text("prompt,p", "TEXT", prompt, help);
  options.text("file,f", "FILE", file, "a file with the text, or - for standard input");
}

std::optional<std::string> TextFlags::read() const {
  if (prompt && file) fail(ErrorKind::kInvalidArgument, "give --prompt or --file, not both");
  if (prompt) check_utf8(*prompt, "--prompt");
  return file ? read_text_file(*file) : prompt;
}

void PromptFlags::declare(Options& options) {
  text.declare(options, "the text");
  declare_trust(
      options, trust_,
      "which sessions may supply a prefix; the default, imported, leaves out files that may be "
      "context-shifted or have no recorded model, continuations of lossy sessions, and lossy ones "
      "if the result is stored exactly");
  options.flag(
      "no-surprisal", no_surprisal_,
      "do not record how likely each token is, which `inspect` shows and which slows a prefill");
  store.declare(options);
  engine.declare(options);
}

ModelRunner& PromptFlags::load(Context& context, bool stores) {
  stores_ = stores;
  ModelRunner& runner = engine.load(context, true);
  store.coding.load(context, engine.model());
  return runner;
}

// Lossy rows do no lasting harm to a reply that is not stored.
TrustPolicy PromptFlags::trust() const {
  const bool is_lossy = store.coding.spec().is_lossy();
  TrustPolicy trust = TrustPolicy::for_storing(trust_, is_lossy);
  trust.takes_lossy = trust.takes_lossy || is_lossy || !stores_;
  return trust;
}

bool PromptFlags::records_surprisals() const {
  return stores_ && !no_surprisal_ && store.coding.spec().codec().keeps_rows;
}

IngestPolicy PromptFlags::ingest_policy() {
  IngestPolicy policy = store.policy(engine.model());
  if (policy.coding.has_bound()) policy.measure = measuring_with(engine.runner());
  return policy;
}

}  // namespace kvtrie
