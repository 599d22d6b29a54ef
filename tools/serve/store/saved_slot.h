#pragma once

#include "tools/engine/server/slot_folder.h"
#include "tools/serve/llama/server_traits.h"

namespace kvtrie {

// This is a slot that the server has saved, and that is yet to be stored.
struct SavedSlot {
  uint32_t slot = 0;
  std::string name;
  std::shared_ptr<SlotFile> file;
  Import import;
  ServedModel model;
  bool was_continued = false;   // Its conversation has had more than one turn.
  uint32_t decoded_tokens = 0;  // This many first rows may have been decoded from lossy ones.
  uint32_t prompt_tokens = 0;   // This is 0 if its last request is not known.
  uint32_t edit_tokens = 0;     // See NewTurnFacts.
  KeyTag key_tag = 0;

  bool has_media() const { return import.llama && import.llama->media != 0; }
};

// Returns the name under which the proxy stores such a slot.
std::string session_name(const Import& import, const ServedModel& model, KeyTag key_tag);

}  // namespace kvtrie
