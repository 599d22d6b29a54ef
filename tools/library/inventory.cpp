#include "tools/library/inventory.h"

#include <algorithm>

namespace kvtrie {

ArchiveInventory take_inventory(Archive& archive) {
  ArchiveInventory inventory{.footprint = measure_footprint(archive, archive.sessions()),
                             .archive_bytes = archive.occupied_bytes()};
  const Footprint& footprint = inventory.footprint;
  inventory.bytes_by_content = footprint.bytes_by_content();
  inventory.reclaimable_bytes =
      inventory.archive_bytes - std::min(inventory.archive_bytes, footprint.size_bytes());
  const std::vector<Footprint::SessionBytes> bytes = footprint.bytes_by_session();
  for (size_t s = 0; s < bytes.size(); ++s) {
    const SessionInfo& info = footprint.sessions[s].info;
    inventory.sessions.push_back(
        {.info = info, .bytes = bytes[s], .use = archive.read_use(info.name)});
    inventory.source_bytes += info.source_bytes;
    inventory.tokens += info.tokens.value_or(0);
    inventory.lossy_sessions += info.is_lossy() ? 1 : 0;
  }
  return inventory;
}

}  // namespace kvtrie
