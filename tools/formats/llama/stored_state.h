#pragma once

#include "format/session/session_reader.h"
#include "tools/formats/llama/media.h"

namespace kvtrie {

// Returns the layout of a stored session, if it is a llama.cpp cache. Decodes no rows.
std::optional<LlamaState> read_stored_layout(SessionReader& reader, const Session& session);

// This is a stored llama.cpp session, understood well enough to be rewritten for another build. One
// that has only tokens has an empty state.
struct StoredState {
  Session session;
  LlamaState state;  // with only those checkpoints that agree with it
  std::vector<Token> tokens;
  uint32_t cached_tokens = 0;  // This many first tokens have cells. A save may list one more.
  // If this is set, `tokens` may have keys, and the state's runs count tokens.
  std::optional<SlotMedia> media;

  // Parses the session, and decodes no rows. Throws, saying why, if no engine could continue it.
  static StoredState read(SessionReader& reader, Session session);
  // This also takes a session with pictures or sound, which only a server can continue.
  static StoredState read_for_server(SessionReader& reader, Session session);

  Recipe recipe() const;

  // Returns the position, x, y and token that the file has for the cell of this token.
  SlotMedia::Place place_of(uint32_t token) const;
  // Returns the most of the first `wanted` tokens that can be restored. A recurrent state cannot be
  // rewound, and a sliding window only as far as its cells reach, so that may be the tokens of a
  // checkpoint, or none. `window` is the model's, or 0.
  uint32_t restorable(uint32_t wanted, uint32_t window) const;
  // Returns the same, less the rows of a lossy session that are better computed again, unless they
  // end at a checkpoint.
  uint32_t usable(uint32_t wanted, uint32_t window) const;
  // Returns for each section the cells from which `count` tokens are restored.
  std::vector<const CellGroup*> groups_for(uint32_t count) const;
  // Returns the same for the draft model, or nothing if its state cannot be cut to that many.
  std::vector<const CellGroup*> draft_groups_for(uint32_t count) const;
  // These return where the session's layout has these rows, and this record of a recurrent state.
  size_t section_index(const CellGroup& group) const;
  size_t array_index(const TensorRecord& record) const;

  [[noreturn]] void refuse(ErrorKind kind, std::string_view why,
                           Remedy remedy = Remedy::kNone) const;

 private:
  template <class List, class Test>
  size_t index_in(const List& list, const Test& test) const;
};

// Returns the first position from which none is missing, and its row.
std::pair<uint32_t, uint32_t> unbroken_start(const CellGroup& group);

}  // namespace kvtrie
