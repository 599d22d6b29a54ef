#pragma once

#include "format/session_reader.h"
#include "tools/interchange/llama_state.h"

namespace kvtrie {

// The layout of a stored session, if it is a llama.cpp cache. Decodes no rows.
std::optional<LlamaState> read_stored_layout(SessionReader& reader, const Session& session);

// A stored llama.cpp session, understood well enough to be rewritten for another build. One that
// has only tokens has an empty state.
struct StoredState {
  Session session;
  LlamaState state;
  std::vector<Token> tokens;
  uint32_t cached_tokens = 0;  // the first so many have cells; a save may list one more

  // Decodes no rows. Throws, saying why, if no engine could continue the session.
  static StoredState read(SessionReader& reader, Session session);

  Recipe recipe() const;
  // How many of the first `wanted` tokens can be restored: all, or none. A recurrent state cannot
  // be rewound, and a sliding window only as far as its cells reach. `window` is the model's, or 0.
  uint32_t restorable(uint32_t wanted, uint32_t window) const;
};

// The state of a few tokens from a live engine, which shows how it lays states out.
struct EngineDialect {
  Bytes prefix;
  LlamaBody body;
  uint32_t window = 0;        // the model's, or 0
  uint32_t window_cells = 0;  // the most that the engine's window section takes
};

// The first `tokens` of the session as a state in that dialect, which `restorable` must allow.
// Versions, stream counts, cell fields and a transposed V are converted. Other differences throw.
ByteView write_engine_state(SessionReader& reader, const StoredState& stored, uint32_t tokens,
                            const EngineDialect& engine, Scratch<uint8_t>& buffer);

}  // namespace kvtrie
