#include "tools/serve/store/session_finder.h"

#include "tools/library/serving_record.h"

namespace kvtrie {

SessionFinder::SessionFinder(const StoreOptions& options, Counters& counters)
    : trust_(TrustPolicy::for_storing(options.trust, options.coding.is_lossy())),
      searcher_(options, 1, counters),
      decoder_(options, options.threads, counters) {
  // No user is there to see that a session of an unrecorded model gave a wrong reply.
  trust_.takes_unrecorded = false;
}

uint32_t SessionFinder::restorable(const StoredState& stored, uint32_t wanted,
                                   const ServerTraits& server) {
  check_convertible(stored, server.sample.body);
  // The server would take the same picture's rows from any projector.
  const Labels& labels = stored.session.info.labels;
  if (const auto label = labels.find(kProjectorLabel); label == labels.end() ||
                                                       server.model.projector.empty() ||
                                                       label->second != server.model.projector)
    wanted = std::min(wanted, tokens_before_media(stored.tokens));
  return stored.usable(wanted, server.needed_window());
}

std::optional<Offer> SessionFinder::find(const ServerTraits& server, std::span<const Token> tokens,
                                         uint32_t least, KeyTag client) {
  const std::scoped_lock lock(searcher_.mutex);
  Repository& repository = searcher_.repository;
  const auto supplied = [&](SessionReader& reader, const Session& session, uint32_t wanted) {
    if (!is_llama_format(session.info.format) || !is_open_to(session.info, client) ||
        is_rejected(session.info.name))
      return 0U;
    return restorable(StoredState::read_for_server(reader, session), wanted, server);
  };
  const auto on_unusable = [&](const SessionInfo& info, const Error& error) {
    // Other cache types are no fault of a session, and the miss explainer tells of them once.
    if (reject(info.name) && remedy_of(error) != Remedy::kGiveItsCacheTypes)
      repository.notices().warn(error.what(), remedy_of(error));
  };
  const std::optional<FoundPrefix> found =
      repository.find_prefix({.tokens = tokens,
                              .model = *server.model.spec,
                              .trust = trust_,
                              .rope_factors = server.model.rope_factors,
                              .least_tokens = least,
                              .restorable = supplied,
                              .on_unusable = on_unusable});
  repository.release();
  if (!found) return std::nullopt;
  return Offer{.session = found->session.info.name,
               .tokens = found->tokens,
               .file_bytes = server.most_file_bytes(found->tokens, 0),
               .codec = found->session.info.codec};
}

bool SessionFinder::read(const ServerTraits& server, const std::string& name,
                         const Abandoned& is_abandoned,
                         const std::function<void(SessionReader&, const StoredState&)>& work) {
  const std::scoped_lock lock(decoder_.mutex);
  if (!decoder_.repository.exists()) return false;
  server.model.spec->offer_to(decoder_.runtime);
  decoder_.runtime.progress.listen({.on_advance = [is_abandoned](uint64_t) {
    if (is_abandoned && is_abandoned()) fail(ErrorKind::kInterrupted, "interrupted");
  }});
  return retry_if_freed([&] {
    const std::shared_ptr<Archive> archive = decoder_.repository.snapshot();
    decoder_.repository.release();
    const std::optional<SessionEntry> entry = archive->find_session(name);
    if (!entry) return false;
    SessionReader reader(*archive, decoder_.runtime);
    Session session = archive->read_session(*entry);
    server.model.spec->check_same(session.info);
    work(reader, StoredState::read_for_server(reader, std::move(session)));
    return true;
  });
}

bool SessionFinder::is_tainted(uint64_t signature) try {
  const std::scoped_lock lock(searcher_.mutex);
  Repository& repository = searcher_.repository;
  const ServingRecord record =
      retry_if_freed([&] { return ServingRecord::read(repository.read()); });
  repository.release();
  return std::ranges::count(record.upstreams, std::pair(signature, true)) != 0;
} catch (const Error&) {
  return false;  // There is no archive yet, or none that can be read.
}

bool SessionFinder::is_rejected(const std::string& name) {
  const std::scoped_lock lock(rejected_mutex_);
  return rejected_.contains(name);
}

bool SessionFinder::reject(const std::string& name) {
  const std::scoped_lock lock(rejected_mutex_);
  return rejected_.insert(name).second;
}

void SessionFinder::accept(const std::string& name) {
  const std::scoped_lock lock(rejected_mutex_);
  rejected_.erase(name);
}

void SessionFinder::accept_all() {
  const std::scoped_lock lock(rejected_mutex_);
  rejected_.clear();
}

}  // namespace kvtrie
