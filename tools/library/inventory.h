#pragma once

#include "format/compact/footprint.h"

namespace kvtrie {

// The names of the kinds of Content, as reports give them.
constexpr std::array<const char*, kContentKinds> kContentNames{
    "rows",    "tokens",     "states",      "opaque",        "profiles",
    "records", "lossy_rows", "refinements", "modelled_rows", "notes"};

// What an archive holds, and where its bytes go.
struct ArchiveInventory {
  struct Item {
    SessionInfo info;
    Footprint::SessionBytes bytes;
    Use use;
  };

  Footprint footprint;
  std::vector<Item> sessions;
  std::array<uint64_t, kContentKinds> bytes_by_content{};
  uint64_t archive_bytes = 0;
  uint64_t reclaimable_bytes = 0;  // A compaction would free these.
  // These are sums over the sessions, in which what is shared counts again for each.
  uint64_t source_bytes = 0;
  uint64_t tokens = 0;
  size_t lossy_sessions = 0;
};

ArchiveInventory take_inventory(Archive& archive);

}  // namespace kvtrie
