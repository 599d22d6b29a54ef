#pragma once

#include "tools/engine/server/llama_client.h"
#include "tools/engine/server/slot_folder.h"
#include "tools/formats/import.h"

namespace kvtrie {

// Has the server write the file, and checks that it is whole. Returns nothing if the slot is empty.
// Throws kInvalidArgument if the server saves to another folder, or to none.
std::optional<Import> save_slot(const LlamaClient& client, uint32_t slot, SlotFile& file);

// Has the server load the file. It must be whole, as the server aborts on one that is cut short.
// Throws kUnsupported if the server does not take it.
void restore_slot(const LlamaClient& client, uint32_t slot, SlotFile& file, uint32_t tokens);

}  // namespace kvtrie
