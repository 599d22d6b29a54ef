#pragma once

#include "tools/formats/import.h"
#include "tools/serve/llama/llama_client.h"
#include "tools/serve/store/slot_folder.h"

namespace kvtrie {

// Has the server write the file, and checks that it is whole. Returns nothing if the slot is empty.
// Throws kInvalidArgument if the server saves to another folder, or to none.
std::optional<Import> save_slot(const LlamaClient& client, uint32_t slot, SlotFile& file);

// Has the server load the file. It must be whole, as the server aborts on one that is cut short.
// Throws kUnsupported if the server does not take it.
void restore_slot(const LlamaClient& client, uint32_t slot, SlotFile& file, uint32_t tokens);

}  // namespace kvtrie
