#include "format/session/provenance.h"

#include <algorithm>

#include "format/codecs/lossy/lossy_rows.h"

namespace kvtrie {
namespace {

// Rows that no session of the same model explains may be those of one that has no tokens, or is
// recorded under another model. No index leads to such a session, so this many are looked through,
// which takes about as long as a commit.
constexpr int kMostScannedSessions = 1024;

// Returns the first section of K and V that is not a window.
std::optional<size_t> main_section(const CacheLayout& layout) {
  for (size_t s = layout.has_tokens ? 1 : 0; s < layout.sections.size(); ++s) {
    if (!layout.sections[s].sliding) return s;
  }
  return std::nullopt;
}

// Returns the place after the section's first `rows` rows. A refined row counts as its base's.
TriePlace place_after(Archive& archive, std::span<const Span> spans, uint32_t rows) {
  if (rows == 0) return {};
  const Piece piece = pieces_of(archive, spans, rows - 1).front();
  const uint32_t inside = piece.first + rows - piece.row;
  const Coding& coding = piece.segment->coding;
  return coding.refines() ? TriePlace{coding.base.segment, coding.base.rows - 1 + inside}
                          : TriePlace{piece.id, inside};
}

// Weighs the stored sessions that have the last row that the new one shares, and so all before it.
class Witnesses {
 public:
  Witnesses(Archive& archive, const Session& fresh, uint32_t rows, TriePlace place)
      : archive_(archive), fresh_(fresh), rows_(rows), place_(place) {}

  // Returns false once no later session can change the verdict. Shorter ones must come first.
  bool hear(const Session& other) {
    if (other.info.is_tokens_only()) return true;
    const std::optional<size_t> section = main_section(other.layout);
    const uint32_t rows = section ? other.layout.sections[*section].rows : 0;
    const bool is_copy = other.info.digest == fresh_.info.digest;
    bool has_row = false;
    // The lossy codec keeps the sinks exact, so any session may share them with a doubtful one.
    if (!is_copy && section && rows >= rows_ && rows_ > kSinkRows) {
      survives_damage(
          [&] { has_row = place_after(archive_, other.spans[*section], rows_) == place_; });
    }
    if (!is_copy && !has_row) return true;
    const bool is_contained = is_copy || rows == rows_;
    if (other.info.origin == Origin::kContinued) {
      has_doubtful_ = true;
      contains_doubtful_ = contains_doubtful_ || is_contained;
    } else {
      has_other_ = true;
    }
    return !contains_doubtful_ && (is_contained || !has_other_);
  }

  bool finds_continued() const { return contains_doubtful_ || (has_doubtful_ && !has_other_); }
  bool has_other() const { return has_other_; }

 private:
  Archive& archive_;
  const Session& fresh_;
  uint32_t rows_;
  TriePlace place_;
  bool contains_doubtful_ = false;
  bool has_doubtful_ = false;
  bool has_other_ = false;
};

void scan_sessions(Archive& archive, Witnesses& witnesses) {
  std::vector<SessionEntry> others;
  Digest next;
  for (int i = 0; i < kMostScannedSessions; ++i) {
    const std::optional<IndexEntry> found =
        archive.index().first_from({IndexTable::kSessions, next});
    if (!found || found->key.table() != IndexTable::kSessions) break;
    next = found->key.digest();
    survives_damage([&] {
      const SessionEntry entry = archive.find_session(next).value_or(SessionEntry());
      if (archive.read_info(entry).origin != Origin::kContinued) return others.push_back(entry);
      witnesses.hear(archive.read_session(entry));
    });
    next += {.low = 1};
  }
  // The others matter only if they can clear the rows of a doubt.
  for (const SessionEntry& entry : others) {
    if (!witnesses.finds_continued()) return;
    survives_damage([&] { witnesses.hear(archive.read_session(entry)); });
  }
}

}  // namespace

bool has_continued_rows(Archive& archive, Runtime& runtime, TokenIndex& index,
                        const NewSession& fresh) {
  const Session& session = fresh.session;
  const std::optional<size_t> section = main_section(session.layout);
  const uint32_t rows = section ? fresh.shared_rows[*section] : 0;
  const TriePlace place =
      section ? place_after(archive, session.spans[*section], rows) : TriePlace();
  if (section && !session.info.is_lossy()) {
    const Section& ours = session.layout.sections[*section];
    if (goes_on_with_decoded_rows(archive, runtime, SectionSource(fresh.file, ours), place, rows))
      return true;
    if (rows <= kSinkRows && rows != ours.rows) return false;
  }
  Witnesses witnesses(archive, session, rows, place);
  if (fresh.replaced != nullptr) witnesses.hear(*fresh.replaced);
  const size_t count = section ? std::min<size_t>(rows, fresh.tokens.size()) : fresh.tokens.size();
  bool is_indexed = false;
  index.visit_sessions_from(session.info.identity, fresh.tokens.first(count),
                            [&](const Session& other) {
                              is_indexed = true;
                              return witnesses.hear(other);
                            });
  if (!is_indexed && !witnesses.has_other() && rows > kSinkRows) scan_sessions(archive, witnesses);
  return witnesses.finds_continued();
}

}  // namespace kvtrie
