#pragma once

// A cache format is a kind of file that some program saves. Each lives in a folder beside this
// file, and is listed in registry.inc:
//
//   llama/    llama.cpp's slot and context files;
//   tensors/  safetensors and HDF5, as transformers, mlx-lm and kvtrie itself write them.
//
// A format only describes a file: it says which bytes are rows of K and V, and which prefixes of a
// stored session can be continued. A wrong description costs bytes, never exactness, and a file
// that no format recognises is stored as opaque bytes. The other folders read what goes with a
// cache: gguf/ reads models, and text/ reads prompts, chats and token lists. docs/contributing.md
// shows how to add a format.

#include "format/session/session_reader.h"
#include "tools/formats/gguf/gguf_model.h"
#include "tools/formats/import.h"

namespace kvtrie {

// The defaults suit a file whose layout says all that there is to know about it.
class CacheFormat {
 public:
  virtual ~CacheFormat() = default;

  // Returns whether this format's imports have that name as SessionInfo::format.
  virtual bool has_name(std::string_view name) const = 0;
  // Lays the file out, or returns nothing if it is not of this format. A file that only looks like
  // one is returned as opaque, with a warning.
  virtual std::optional<Import> import(const Source& file) const = 0;

  // Returns the most of the first `wanted` tokens from which the session can be continued. `window`
  // is the model's sliding window, or 0 if it has none or that is unknown. Throws if no engine
  // could continue the session.
  virtual uint32_t restorable_tokens(SessionReader& reader, const Session& session, uint32_t wanted,
                                     uint32_t window) const;
  // Returns the same with no window, but also for a session that only a server can continue.
  virtual uint32_t servable_tokens(SessionReader& reader, const Session& session,
                                   uint32_t wanted) const {
    return restorable_tokens(reader, session, wanted, 0);
  }

  // These return why the model cannot have made the cache, or nothing if it can have.
  virtual std::string misfit(const GgufModel& model, const Import& import) const;
  virtual std::string misfit(const GgufModel& model, SessionReader& reader,
                             const Session& session) const;
};

// Returns the format of a session or an import. That of an opaque file restores nothing.
const CacheFormat& format_of(const SessionInfo& info);

// Asks each format in turn. Every file can be imported: one that no format knows is opaque.
Import import_file(const Source& file);

}  // namespace kvtrie
