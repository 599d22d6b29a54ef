#pragma once

// llama/ understands the states that llama.cpp saves, without linking it: a server's slot file
// (`ggsq`), a whole context (`ggsn`), and a sequence's state in an engine's memory.
// spec/interchange.md describes them. A state's **body** is a list of sections, each for attention
// or for a recurrent state, and a **cell** holds one position. A **trailer** may follow, with
// checkpoints or a draft model's state. A **dialect** is the way in which one build of llama.cpp
// lays all that out.
//
//   llama_body.h       parses a body by trying the variants, since the bytes do not name theirs;
//   llama_state.h      parses a whole file, and describes it as a CacheLayout;
//   stored_state.h     parses a stored session again, and tells which prefixes can be restored;
//   media.h            reads and writes the pictures and sounds among its tokens;
//   llama_restore.h    writes such a prefix in the dialect of an engine or a server;
//   checkpoints.h      leaves checkpoints out of a file;
//   slot_conversion.h  chooses that dialect from a sample file or from the user's wishes.
//
// Packing needs only the layout, and gives the file back whatever was misread. Restoring relies on
// the parse, so it refuses, naming the cause, what it cannot convert.

#include <string>

#include "format/records/cache_layout.h"
#include "format/records/model_identity.h"
#include "tools/formats/llama/llama_body.h"

namespace kvtrie {

// A checkpoint is the window or recurrent sections as they were after fewer tokens.
struct Checkpoint {
  uint32_t tokens = 0;
  size_t body = 0;  // These two are indices into LlamaState::trailer_bodies.
  std::optional<size_t> draft_body;
  Extent extent;  // This is all of it in the file.
};

// This describes a file that llama.cpp saved: a server's slot (`ggsq`) or a whole context (`ggsn`).
struct LlamaState {
  bool whole_context = false;
  uint32_t version = 0;
  uint64_t tokens_offset = 0;
  uint32_t tokens = 0;
  bool packed_tokens = false;
  uint32_t media = 0;        // images or sounds among the tokens
  std::string architecture;  // `ggsn` only
  LlamaBody body;
  uint32_t checkpoints = 0;
  uint64_t checkpoint_count_offset = 0;  // This is where the file has that number, if it has any.
  std::vector<Checkpoint> readable_checkpoints;
  bool has_draft = false;
  std::optional<size_t> draft_body;  // This indexes the next, if the draft's state could be read.
  std::vector<LlamaBody> trailer_bodies;  // the states inside trailers that could be read
  uint64_t tail_bytes = 0;                // after all that is understood

  std::string_view format() const { return whole_context ? "ggsn" : "ggsq"; }
  uint32_t sequence_version() const;
  // Returns the first stream of the first attention section that has any K.
  const CellGroup* first_attention() const;
  // Returns whether it has a recurrent state or a second section, as for a sliding window.
  bool has_state_or_window() const;
  // Returns whether the cache is quantised. Only then does its rotation matter.
  bool is_quantised() const;
  Rotation rotation() const;
};

// Returns whether a session with this SessionInfo::format was saved by llama.cpp.
inline bool is_llama_format(std::string_view name) { return name == "ggsq" || name == "ggsn"; }

struct LlamaReading {
  std::optional<LlamaState> state;
  // These two say why there is no state.
  bool cut_short = false;
  std::string problem;  // empty if the file is not llama.cpp's at all
};

LlamaReading read_llama_state(const Source& file);

// Parses a sequence's state as an engine of this version holds it in memory. Throws if it is
// unreadable.
LlamaBody read_llama_blob(ByteView blob, uint32_t version);
// Returns how many bytes of such a state come before its sections.
size_t llama_blob_prefix_bytes(ByteView blob);

// Returns the section for one stream's rows; it has no planes if the stream holds no data.
Section section_of(const CellGroup& group);
CacheLayout layout_of(const LlamaState& state, uint64_t size_bytes);

}  // namespace kvtrie
