#include <fmt/ranges.h>

#include <algorithm>

#include "tools/library/repository.h"

namespace kvtrie {
namespace {

void apply(const Relabelling& change, SessionReader& reader, Session& session) {
  SessionInfo& info = session.info;
  const ModelIdentity before = info.identity;
  change.model.check_fit(reader, session);
  change.model.apply_to(info.identity);
  if (!before.is_same_model(info.identity)) {
    if (info.decodes_with_model()) {
      fail(ErrorKind::kModelMismatch, "'{}' decodes only with {}, so its model cannot be changed",
           info.name, before.describe());
    }
    session.surprisals.clear();
  }
  info.origin = change.origin.value_or(info.origin);
  for (const auto& [key, value] : change.labels) {
    if (value.empty()) {
      info.labels.erase(key);
    } else {
      info.labels[key] = value;
    }
  }
  if (!change.measure_surprisals) return;
  if (!info.has_tokens_in_trie())
    fail(ErrorKind::kUnsupported, "'{}' is stored at level 9, and is in no trie", info.name);
  session.surprisals = change.measure_surprisals(reader, session);
}

}  // namespace

Origin origin_named(std::string_view name) {
  const auto* const found = std::ranges::find(kOriginNames, name);
  if (found == kOriginNames.end())
    fail(ErrorKind::kInvalidArgument, "the origin is one of {}, not '{}'",
         fmt::join(kOriginNames, ", "), name);
  return static_cast<Origin>(found - kOriginNames.begin());
}

std::vector<SessionInfo> Repository::label(Names names, const Relabelling& change) {
  if (change.is_empty())
    fail(ErrorKind::kInvalidArgument,
         "there is nothing to set: no model, label or origin is given");
  std::vector<SessionInfo> labelled;
  if (names.empty()) return labelled;
  const std::shared_ptr<ArchiveWriter> archive = lock(false);
  archive->transact([&] {
    labelled.clear();
    SessionReader reader(*archive, runtime_);
    SessionWriter writer(*archive, runtime_);
    for (const SessionEntry& entry : select_sessions(*archive, names, false)) {
      naming_damage("'" + entry.name + "'", [&] {
        const Session before = archive->read_session(entry);
        Session session = before;
        apply(change, reader, session);
        if (session != before) writer.put(session);
        labelled.push_back(session.info);
      });
    }
    store_vocabulary(*archive, change.model);
  });
  return labelled;
}

}  // namespace kvtrie
