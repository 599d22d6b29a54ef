#pragma once

#include "format/trie/profile_store.h"
#include "tools/engine/conversation.h"

namespace kvtrie {

// Brings the conversation to the first `count` tokens of a session, with room for a continuation.
void restore_for_measuring(Conversation& conversation, Archive& archive, Runtime& runtime,
                           const StoredState& stored, uint32_t count, size_t continuation);

// Returns the cache file with the last bits of its K and V changed at random. With quantised
// weights an engine rounds its activations, so even that moves its predictions: this is its **noise
// floor**, below which no codec can get.
Bytes with_last_bits_flipped(const Source& file);

// Both pack a file into an archive that is there only to be restored from.
Session pack_scratch(ArchiveWriter& scratch, Runtime& runtime, const Source& file,
                     const std::string& name, Rotation rotation,
                     const CodingOptions& options = {.level = 1});
StoredState pack_for_measuring(ArchiveWriter& scratch, Runtime& runtime, const Source& file,
                               const std::string& name, Rotation rotation,
                               const CodingOptions& options = {.level = 1});

}  // namespace kvtrie
