#include "tools/library/selection.h"

#include <algorithm>
#include <set>

namespace kvtrie {

std::vector<SessionEntry> sidecars_of(Archive& archive, const std::string& name) {
  std::vector<SessionEntry> sidecars;
  for (const std::string_view suffix : kSidecarSuffixes) {
    std::optional<SessionEntry> entry = archive.find_session(name + std::string(suffix));
    // One that is too damaged to say what it is counts, so that its loss is reported.
    bool belongs = entry.has_value();
    if (entry)
      survives_damage([&] { belongs = archive.read_info(*entry).labels.contains(kSidecarLabel); });
    if (entry && belongs) sidecars.push_back(std::move(*entry));
  }
  return sidecars;
}

std::vector<SessionEntry> select_sessions(Archive& archive, Names names, bool with_sidecars) {
  if (names.empty()) return archive.sessions();
  std::vector<SessionEntry> entries;
  std::set<std::string> seen;
  const auto add = [&](const SessionEntry& entry) {
    if (seen.insert(entry.name).second) entries.push_back(entry);
  };
  for (const std::string& name : names) {
    add(archive.require_session(name));
    if (with_sidecars) std::ranges::for_each(sidecars_of(archive, name), add);
  }
  return entries;
}

}  // namespace kvtrie
