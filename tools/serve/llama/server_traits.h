#pragma once

#include "tools/engine/server/llama_client.h"
#include "tools/engine/server/slot_folder.h"
#include "tools/engine/server/slot_sample.h"
#include "tools/formats/llama/llama_restore.h"
#include "tools/library/model_spec.h"
#include "tools/serve/scheduler/messages.h"

namespace kvtrie {

// Describes the model that a server runs.
struct ServedModel {
  std::shared_ptr<const ModelSpec> spec;
  ModelIdentity identity;
  uint32_t window = 0;  // This is its sliding window in tokens, or 0.
  RopeFactors rope_factors = RopeFactors::kUnknown;
  // This tells apart the projectors that turn pictures and sounds into rows. It is empty if there
  // is none, or if nothing is known of it.
  std::string projector;
  // Throws if the model cannot have written that state.
  std::function<void(const LlamaState&)> check_fit;
};

// Describes how one running server behaves. That is found by experiment, because a build number
// does not tell, and the server does not show its flags.
struct ServerTraits {
  ServerProps props;
  ServedModel model;
  LlamaState sample;  // The server saved this slot of a few tokens.
  uint64_t sample_bytes = 0;
  ServerBehaviour behaviour;
  std::string signature;

  // Finds the traits by a few tiny requests, which leave every slot empty.
  static ServerTraits probe(const LlamaClient& client, SlotFolder& folder, ServerProps props,
                            ServedModel model);

  // Returns whether the server keeps prompts in its own memory, beside its slots (--cache-ram).
  // This leaves every slot empty too.
  bool has_own_cache(const LlamaClient& client) const;

  // Returns the cells that a window must have to be reused. Some servers want two more than they
  // need.
  uint32_t needed_window() const { return model.window == 0 ? 0 : model.window + 2; }
  // Returns an upper bound on the size of a slot file with that many tokens and checkpoints.
  uint64_t most_file_bytes(uint32_t tokens, uint32_t checkpoints) const {
    return most_slot_bytes(sample, sample_bytes,
                           {.tokens = tokens, .checkpoints = checkpoints, .window = model.window});
  }
};

}  // namespace kvtrie
