#pragma once

#include "tools/library/ingest.h"

namespace kvtrie {

// What is to be recorded of stored sessions. Their bytes stay as they are.
struct Relabelling {
  // All that this knows takes the place of what was recorded.
  const ModelSpec& model;
  Labels labels;  // An empty value removes its label.
  // This is the one way in which a session becomes more trusted.
  std::optional<Origin> origin;
  // If this is set, it returns the surprisals of a session's tokens.
  std::function<Surprisals(SessionReader&, const Session&)> measure_surprisals;

  bool is_empty() const { return labels.empty() && !origin && model.identity() == ModelIdentity(); }
};

// Returns the origin with that name among kOriginNames. Throws if there is none.
Origin origin_named(std::string_view name);

}  // namespace kvtrie
