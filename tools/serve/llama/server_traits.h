#pragma once

#include "tools/formats/llama/llama_restore.h"
#include "tools/library/model_spec.h"
#include "tools/serve/llama/llama_client.h"

namespace kvtrie {

// Describes the model that a server runs.
struct ServedModel {
  std::shared_ptr<const ModelSpec> spec;
  ModelIdentity identity;
  uint32_t window = 0;  // This is its sliding window in tokens, or 0.
  RopeFactors rope_factors = RopeFactors::kUnknown;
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
  bool makes_checkpoints = true;
  bool empties_idle_slots = false;  // It does so whenever a request starts.
  bool pins_messages = true;        // The route /v1/messages obeys `id_slot`.

  // Finds the traits by a few tiny requests, which leave every slot empty.
  static ServerTraits probe(const LlamaClient& client, const std::filesystem::path& slot_folder,
                            ServerProps props, ServedModel model);

  bool is_recurrent() const;
  // Returns whether a slot can be cut back to any prefix.
  bool rewinds() const { return sample.body.size() == 1 && !is_recurrent(); }
  // Returns whether the slots divide one context among them.
  bool shares_cells() const { return props.slots > 1 && sample.body.front().streams == 1; }
  // Servers that write earlier versions leave their checkpoints out of a save.
  bool saves_checkpoints() const { return sample.version >= 4; }
  // Returns an upper bound on the size of a slot file with that many tokens and checkpoints.
  uint64_t most_file_bytes(uint32_t tokens, uint32_t checkpoints) const;
};

}  // namespace kvtrie
