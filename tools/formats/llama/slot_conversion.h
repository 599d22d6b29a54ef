#pragma once

#include "tools/formats/llama/llama_restore.h"

namespace kvtrie {

// This says how a server's slot file is to differ from the stored one (spec/interchange.md,
// "Converting").
struct SlotConversion {
  std::optional<uint32_t> tokens;
  std::optional<LlamaState> sample;  // a file of the target server's; the next three override it
  std::optional<uint32_t> version;
  std::optional<uint32_t> streams;
  std::optional<bool> transposed;

  // The user or the model tells these, since no file does.
  Rotation rotation = Rotation::kUnknown;
  uint32_t kv_heads = 0;
  uint32_t window = 0;
};

// Writes the session as a slot file with those changes. Throws, naming the cause, if the result
// would be wrong.
void convert_slot(SessionReader& reader, const StoredState& stored,
                  const SlotConversion& conversion, const OpenSink& open);

}  // namespace kvtrie
