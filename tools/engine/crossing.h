// Crossing makes a session for the runner's model from one that another engine, or other weights of
// the same model, computed. The user declares the two to be the same model, and that is checked:
//
//   1. The tokens must have the same text in both vocabularies.
//   2. The runner computes the first tokens itself. Their rows show how it pairs K's channels for
//      RoPE, and must agree with the session's in every layer.
//   3. It computes the last tokens after the converted rows. Another RoPE shows only there.
//
// The new session has the runner's own rows for the first tokens, which are what `serve` checks.
#pragma once

#include "tools/engine/model_runner.h"
#include "tools/engine/row_agreement.h"

namespace kvtrie {

// These labels record the name of the session that was converted, and its model.
constexpr const char* kCrossedFromLabel = "crossed-from";
constexpr const char* kCrossedModelLabel = "crossed-from-model";

struct CrossingRequest {
  std::string source;
  std::string name;  // of the new session
  // This is the source model's tokenizer.json. Without it, the archive must have that vocabulary.
  std::optional<std::filesystem::path> tokenizer;
  bool has_quantised_weights = false;  // whether the source's model has
};

struct CrossingReport {
  IngestReport stored;
  bool reordered_keys = false;
  RowErrors first_rows;
  RowErrors last_rows;
  double rope_angle = 0;
};

// Throws kModelMismatch if a check fails, and kUnsupported for a cache that is more than the K and
// V of all its tokens.
CrossingReport cross_session(Repository& repository, ModelRunner& runner,
                             const CrossingRequest& request, const IngestPolicy& policy);

}  // namespace kvtrie
