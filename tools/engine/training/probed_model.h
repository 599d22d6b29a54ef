#pragma once

#include "tools/engine/training/trained_model.h"
#include "tools/library/passages.h"

namespace kvtrie {

// This is a model as training without gradients needs it (probe_training.h).
class ProbedModel : public TrainedModel {
 public:
  // Returns the state after the passage's first `count` tokens, as a file that `load` takes.
  virtual Bytes state_after(const Passage& passage, uint32_t count) = 0;
  // These return the most and the fewest tokens that a loaded state and its continuation may have.
  virtual uint32_t context_tokens() const = 0;
  virtual uint32_t least_context_tokens() const = 0;
};

}  // namespace kvtrie
