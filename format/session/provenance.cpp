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
    const Origin origin = other.info.origin;
    if (is_contained && origin >= Origin::kContinued)
      contained_ = std::max(contained_, std::optional(origin));
    // The start of a shifted session may well be sound, so it neither casts a doubt nor clears one.
    has_continued_ = has_continued_ || origin == Origin::kContinued;
    has_trusted_ = has_trusted_ || origin < Origin::kContinued;
    return is_contained || (!contained_ && !has_trusted_);
  }

  std::optional<Origin> doubt() const {
    if (contained_ || !has_continued_ || has_trusted_) return contained_;
    return Origin::kContinued;
  }
  bool has_verdict() const { return has_trusted_ || contained_; }

 private:
  Archive& archive_;
  const Session& fresh_;
  uint32_t rows_;
  TriePlace place_;
  std::optional<Origin> contained_;
  bool has_continued_ = false;
  bool has_trusted_ = false;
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
      if (archive.read_info(entry).origin < Origin::kContinued) return others.push_back(entry);
      witnesses.hear(archive.read_session(entry));
    });
    next += {.low = 1};
  }
  // The others matter only if they can clear the rows of a doubt.
  for (const SessionEntry& entry : others) {
    if (!witnesses.doubt()) return;
    survives_damage([&] { witnesses.hear(archive.read_session(entry)); });
  }
}

}  // namespace

std::optional<Origin> inherited_doubt(Archive& archive, Runtime& runtime, TokenIndex& index,
                                      const IncomingSession& fresh) {
  const Session& session = fresh.session;
  const std::optional<size_t> section = main_section(session.layout);
  const uint32_t rows = section ? fresh.shared_rows[*section] : 0;
  const TriePlace place =
      section ? place_after(archive, session.spans[*section], rows) : TriePlace();
  if (section && !session.info.is_lossy()) {
    const Section& ours = session.layout.sections[*section];
    if (goes_on_with_decoded_rows(archive, runtime, SectionSource(fresh.file, ours), place, rows))
      return Origin::kContinued;
  }
  Witnesses witnesses(archive, session, rows, place);
  if (fresh.replaced != nullptr) witnesses.hear(*fresh.replaced);
  // A session that shares no rows may still be a copy of one in another codec, with the same
  // tokens.
  const bool shares_rows = rows > kSinkRows;
  const size_t count = std::min<size_t>(shares_rows ? rows : SIZE_MAX, fresh.tokens.size());
  index.visit_sessions_from(session.info.identity, fresh.tokens.first(count),
                            std::bind_front(&Witnesses::hear, &witnesses));
  if (shares_rows && !witnesses.has_verdict()) scan_sessions(archive, witnesses);
  return witnesses.doubt();
}

}  // namespace kvtrie
