#include "format/session/verify.h"

#include <algorithm>

#include "format/records/skeleton.h"
#include "format/session/session_reader.h"
#include "format/session/trie_check.h"

namespace kvtrie {
namespace {

// Sessions' records are kept between the two passes up to this size, and the rest are read again.
constexpr size_t kMostKeptBytes = size_t{32} << 20;

size_t memory_bytes(const Session& session) {
  size_t size_bytes = sizeof(Session) + session.skeleton.size() + session.surprisals.size() +
                      session.token_code.size() + session.layout.tables.size() * sizeof(Table) +
                      session.layout.arrays.size() * sizeof(Array);
  for (const auto& [key, value] : session.info.labels) size_bytes += key.size() + value.size();
  for (const Section& section : session.layout.sections)
    size_bytes += section.planes.size() * sizeof(Plane) + section.order.size() * sizeof(CellRun);
  for (const std::vector<Chunk>& chunks : session.chunks)
    size_bytes += chunks.size() * sizeof(Chunk);
  return size_bytes;
}

// Checks sessions to one depth. A first pass collects what they need, which is then checked once,
// and a second pass draws the conclusion for each.
class Verification {
 public:
  Verification(Archive& archive, Runtime& runtime, VerifyDepth depth)
      : archive_(archive),
        runtime_(runtime),
        depth_(depth),
        tree_(archive),
        scan_(archive, runtime, depth),
        reader_(archive, runtime),
        tokens_(archive, runtime) {}

  // `cause` is where the session's damage will be noted. This throws if it finds some already.
  void add(const SessionEntry& entry, Session session, std::string& cause) {
    Pending pending{.entry = &entry, .cause = &cause, .is_alone = is_checked_alone(session)};
    for (size_t s = 0; s < session.spans.size(); ++s)
      pending.spans.push_back(tree_.add(session, s));
    if (!pending.is_alone) {
      progress_bytes_ += session.info.source_bytes;
      for (size_t a = 0; a < session.chunks.size(); ++a) {
        for (const Chunk& chunk : session.chunks[a])
          scan_.add_chunk(session.layout.arrays[a].type, chunk);
      }
    }
    kept_bytes_ += memory_bytes(session);
    if (kept_bytes_ <= kMostKeptBytes) pending.kept = std::make_unique<Session>(std::move(session));
    pending_.push_back(std::move(pending));
  }

  void run() {
    tree_.cut();
    TrieCheck rows(tree_, scan_);
    for (const Pending& pending : pending_) {
      for (size_t s = 0; s < pending.spans.size() && !pending.is_alone; ++s)
        rows.want(s, pending.spans[s]);
    }
    rows.run(progress_bytes_);
    // In the trie's order, each session has the most in common with the one before it.
    std::ranges::stable_sort(pending_, {}, [&](const Pending& pending) {
      if (pending.spans.empty() || pending.spans[0].empty()) return uint32_t{0};
      return tree_.runs().rank(tree_.last_run(pending.spans[0].back()));
    });
    for (const Pending& pending : pending_) {
      *pending.cause = damage_in([&] { check(pending, rows); });
      runtime_.progress.check_cancelled();
    }
  }

 private:
  struct Pending {
    const SessionEntry* entry;
    std::string* cause;
    bool is_alone;
    std::unique_ptr<Session> kept;
    std::vector<std::vector<SpanTree::PlacedSpan>> spans;  // There are some for each section.
  };

  // Whether the session's digest, or the decoding of its rows, depends on its whole path at once.
  bool is_checked_alone(const Session& session) const {
    if (depth_ == VerifyDepth::kChecksums) return false;
    for (size_t s = 0; s < session.spans.size(); ++s) {
      if (session_codec(session.info.codec).decodes_in_order(s)) return true;
    }
    return session.info.is_tokens_only();
  }

  void check(const Pending& pending, const TrieCheck& rows) {
    const Session session =
        pending.kept ? std::move(*pending.kept) : archive_.read_session(*pending.entry);
    if (pending.is_alone) return reader_.verify(session);
    for (const TrieCheck::Spans spans : pending.spans) rows.require_sound(spans);
    for (size_t a = 0; a < session.chunks.size(); ++a) {
      for (const Chunk& chunk : session.chunks[a]) {
        if (const std::string* const cause = scan_.damage_of(session.layout.arrays[a].type, chunk))
          fail(ErrorKind::kCorrupt, "{}", *cause);
      }
    }
    if (depth_ == VerifyDepth::kChecksums) return;
    Digest digest = chunk_terms(session);
    for (size_t s = 0; s < pending.spans.size(); ++s) {
      if (!session.info.is_lossy() && rows.has_lossy_rows(pending.spans[s]))
        fail(ErrorKind::kCorrupt, "an exact session has lossy rows");
      digest += rows.terms_of(s, pending.spans[s]);
    }
    const bool needs_tokens = std::ranges::any_of(session.layout.tables, &Table::token_word);
    const std::span<const Token> tokens =
        needs_tokens ? tokens_.read(session) : std::span<const Token>();
    digest += skeletons_.digest_of(session.skeleton, session.layout, tokens, tokens_.unchanged());
    require_digest(session, digest);
  }

  Archive& archive_;
  Runtime& runtime_;
  VerifyDepth depth_;
  SpanTree tree_;
  BlockScan scan_;
  SessionReader reader_;
  TokenCache
      tokens_;  // Only `skeletons_` is served by this, so the two agree on what is unchanged.
  SkeletonHasher skeletons_;
  std::vector<Pending> pending_;
  size_t kept_bytes_ = 0;
  uint64_t progress_bytes_ = 0;
};

}  // namespace

bool lacks_model(const Runtime& runtime, const SessionInfo& info) {
  return info.decodes_with_model() && !runtime.models.has_model(info.identity);
}

void refuse_if_it_needs_model(const Runtime& runtime, const SessionInfo& info) {
  if (info.decodes_with_model() || info.is_tokens_only()) runtime.models.require_model(info);
}

std::vector<DamagedSession> find_damaged(Archive& archive, Runtime& runtime,
                                         std::span<const SessionEntry> sessions,
                                         VerifyDepth depth) {
  Verification decoding(archive, runtime, VerifyDepth::kContent);
  Verification checksums(archive, runtime, VerifyDepth::kChecksums);
  std::vector<std::string> causes(sessions.size());
  for (size_t s = 0; s < sessions.size(); ++s) {
    causes[s] = damage_in([&] {
      Session session = archive.read_session(sessions[s]);
      const bool decodes = depth == VerifyDepth::kContent && !lacks_model(runtime, session.info);
      (decodes ? decoding : checksums).add(sessions[s], std::move(session), causes[s]);
    });
    runtime.progress.check_cancelled();
  }
  decoding.run();
  checksums.run();
  std::vector<DamagedSession> damaged;
  for (size_t s = 0; s < sessions.size(); ++s) {
    if (!causes[s].empty()) damaged.push_back({.name = sessions[s].name, .cause = causes[s]});
  }
  return damaged;
}

uint64_t source_bytes_of(Archive& archive, std::span<const SessionEntry> sessions) {
  uint64_t total = 0;
  for (const SessionEntry& entry : sessions)
    survives_damage([&] { total += archive.read_info(entry).source_bytes; });
  return total;
}

}  // namespace kvtrie
