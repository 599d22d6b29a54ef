#pragma once

#include "tools/cli/flags/coding_flags.h"

namespace kvtrie {

void declare_trust(Options& options, std::optional<Origin>& trust, const char* help);
void declare_labels(Options& options, Labels& labels);

// The flags of the commands that store sessions.
struct StoreFlags {
  bool replace = false;
  Labels labels;
  CodingFlags coding;

  void declare(Options& options);
  // The coding must have been loaded.
  IngestPolicy policy(const ModelSpec& model) const {
    return {.model = model, .coding = coding.spec(), .replace = replace, .labels = labels};
  }
};

}  // namespace kvtrie
