#include "format/compact/footprint.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <unordered_set>

#include "format/trie/section_path.h"

namespace kvtrie {
namespace {

// An entry of the index with its part of the nodes above, and the three or so entries that a
// session has among the tokens.
constexpr uint64_t kIndexEntryBytes = 24;
constexpr uint64_t kLinkEntryBytes = 40;
constexpr uint64_t kTokenEntriesBytes = 100;
// Short segments code badly, but compaction merges them, and then even q8_0 comes to this ratio.
constexpr uint32_t kShortRows = 16;
constexpr double kMergedRatio = 0.85;

struct SegmentUse {
  std::set<uint32_t> cuts;
  uint64_t size_bytes = 0;
  uint32_t rows = 0;
  Content content = Content::kRows;
  uint32_t first_share = 0;
};

struct Range {
  SegmentUse* segment;
  uint32_t begin;
  uint32_t end;
  bool on_path;
};

class Survey {
 public:
  explicit Survey(Archive& archive) : archive_(archive) {}

  void add(const SessionEntry& entry) {
    std::vector<Range> ranges;
    Footprint::Holder holder;
    if (!survives_damage([&] { read(entry, holder, ranges); }))
      return result_.unreadable.push_back(entry.name);
    for (const Range& range : ranges) range.segment->cuts.insert({range.begin, range.end});
    ranges_.push_back(std::move(ranges));
    result_.sessions.push_back(std::move(holder));
  }

  Footprint finish() {
    for (auto& [id, use] : segments_) {
      use.first_share = static_cast<uint32_t>(result_.shares.size());
      for (auto cut = use.cuts.begin(); cut != use.cuts.end() && std::next(cut) != use.cuts.end();
           ++cut) {
        const uint32_t rows = *std::next(cut) - *cut;
        result_.shares.push_back(
            {.size_bytes = use.size_bytes * rows / use.rows, .content = use.content, .rows = rows});
      }
    }
    for (size_t s = 0; s < ranges_.size(); ++s) {
      Footprint::Holder& holder = result_.sessions[s];
      for (const Range& range : ranges_[s]) {
        uint32_t share = range.segment->first_share;
        for (auto cut = range.segment->cuts.begin(); *cut < range.end; ++cut, ++share) {
          if (*cut < range.begin) continue;
          holder.shares.push_back(share);
          if (range.on_path) holder.path.push_back(share);
        }
      }
      std::ranges::sort(holder.shares);
      holder.shares.erase(std::ranges::unique(holder.shares).begin(), holder.shares.end());
    }
    return std::move(result_);
  }

 private:
  // A block that several segments or chunks have in common counts for the first.
  uint64_t block_bytes(Digest id) {
    if (!counted_.insert(id).second) return 0;
    return archive_.find_block(id).value_or(RecordHeader()).payload_bytes + kRecordHeaderBytes +
           kIndexEntryBytes;
  }

  SegmentUse& use_of(const Piece& piece, const Section& section, Content content) {
    SegmentUse& use = segments_[piece.id];
    if (use.rows != 0) return use;
    const Segment& segment = *piece.segment;
    use.rows = segment.rows;
    use.content = segment.coding.is_modelled() ? Content::kModelledRows
                  : !segment.coding.lossy      ? content
                  : segment.coding.has_base()  ? Content::kRefinements
                                               : Content::kLossyRows;
    use.size_bytes =
        kRecordHeaderBytes + encode_segment(segment).size() + kIndexEntryBytes +
        kLinkEntryBytes * ((segment.source.rows != 0 ? 2 : 1) + segment.anchors.size());
    for (const Band& band : segment.bands) use.size_bytes += block_bytes(band.block);
    if (segment.parent.rows != 0 && segment.rows < kShortRows && !segment.coding.is_modelled()) {
      const auto raw_bytes = static_cast<double>(segment.rows * section.row_bytes());
      use.size_bytes = std::min(use.size_bytes, static_cast<uint64_t>(kMergedRatio * raw_bytes));
    }
    return use;
  }

  uint32_t profile_share(Digest id) {
    if (const auto found = chunks_.find(id); found != chunks_.end()) return found->second;
    const Profile profile = archive_.read_profile(id);
    uint64_t size_bytes = kRecordHeaderBytes + encode_profile(profile).size() + kIndexEntryBytes +
                          2 * kLinkEntryBytes;
    for (const StoredPredictor& predictor : profile.predictors) {
      for (const Chunk& chunk : predictor.chunks) size_bytes += block_bytes(chunk.block);
    }
    result_.shares.push_back({.size_bytes = size_bytes, .content = Content::kProfiles});
    return chunks_[id] = static_cast<uint32_t>(result_.shares.size() - 1);
  }

  void read(const SessionEntry& entry, Footprint::Holder& holder, std::vector<Range>& ranges) {
    const Session session = archive_.read_session(entry);
    const CacheLayout& layout = session.layout;
    holder.info = session.info;
    holder.has_surprisals = !session.surprisals.empty();
    holder.record_bytes =
        read_record_header(archive_.file(), entry.offset, archive_.size_bytes())
            .value_or(RecordHeader())
            .payload_bytes +
        kRecordHeaderBytes + kIndexEntryBytes + entry.name.size() +
        (layout.has_tokens && !session.info.is_tokens_only() ? kTokenEntriesBytes : 0);
    const size_t path_section =
        layout.has_tokens && layout.sections.size() > 1 && !layout.sections[1].sliding ? 1 : 0;
    for (size_t s = 0; s < layout.sections.size(); ++s) {
      const Content content = layout.has_tokens && s == 0 ? Content::kTokens : Content::kRows;
      for (const Piece& piece : pieces_of(archive_, session.spans[s])) {
        const Coding& coding = piece.segment->coding;
        const bool refines = coding.refines();
        ranges.push_back({.segment = &use_of(piece, layout.sections[s], content),
                          .begin = piece.first,
                          .end = piece.first + piece.count,
                          .on_path = s == path_section && !refines});
        if (refines) holder.shares.push_back(profile_share(coding.profile));
        std::shared_ptr<const Segment> alone = piece.segment;
        if (const TriePlace base = coding.base; base.rows != 0) {
          alone = archive_.read_segment(base.segment);
          const uint32_t begin = base.rows - 1 + piece.first;
          if (begin + piece.count > alone->rows)
            fail(ErrorKind::kCorrupt, "a segment reaches past the end of its base");
          ranges.push_back({.segment = &use_of({.id = base.segment, .segment = alone},
                                               layout.sections[s], content),
                            .begin = begin,
                            .end = begin + piece.count,
                            .on_path = s == path_section && refines});
        }
        if (alone->coding.profile) holder.shares.push_back(profile_share(alone->coding.profile));
      }
    }
    for (size_t a = 0; a < layout.arrays.size(); ++a) {
      for (const Chunk& chunk : session.chunks[a]) {
        const auto [place, is_new] =
            chunks_.try_emplace(chunk.block, static_cast<uint32_t>(result_.shares.size()));
        if (is_new) {
          const bool typed = layout.arrays[a].type != ElementType::kBytes;
          result_.shares.push_back({.size_bytes = block_bytes(chunk.block),
                                    .content = typed ? Content::kStates : Content::kOpaque});
        }
        holder.shares.push_back(place->second);
      }
    }
  }

  Archive& archive_;
  Footprint result_;
  std::unordered_map<Digest, SegmentUse, DigestHash> segments_;
  std::unordered_map<Digest, uint32_t, DigestHash> chunks_;  // and profiles, to their shares
  std::unordered_set<Digest, DigestHash> counted_;
  std::vector<std::vector<Range>> ranges_;  // for each of result_.sessions
};

}  // namespace

std::array<uint64_t, kContentKinds> Footprint::bytes_by_content() const {
  std::array<uint64_t, kContentKinds> sizes{};
  uint64_t& records = sizes[static_cast<size_t>(Content::kRecords)] = kFirstRecordOffset;
  std::vector<bool> counted(shares.size());
  for (const Holder& holder : sessions) {
    records += holder.record_bytes;
    for (const uint32_t share : holder.shares) {
      if (!counted[share])
        sizes[static_cast<size_t>(shares[share].content)] += shares[share].size_bytes;
      counted[share] = true;
    }
  }
  return sizes;
}

uint64_t Footprint::size_bytes() const {
  const std::array<uint64_t, kContentKinds> sizes = bytes_by_content();
  return std::accumulate(sizes.begin(), sizes.end(), uint64_t{0});
}

std::vector<Footprint::SessionBytes> Footprint::bytes_by_session() const {
  std::vector<size_t> holders(shares.size());
  for (const Holder& holder : sessions) {
    for (const uint32_t share : holder.shares) ++holders[share];
  }
  std::vector<SessionBytes> all;
  for (const Holder& holder : sessions) {
    SessionBytes bytes{.stored = holder.record_bytes, .own = holder.record_bytes};
    for (const uint32_t share : holder.shares) {
      if (shares[share].content == Content::kProfiles) continue;
      bytes.stored += shares[share].size_bytes;
      if (holders[share] == 1) bytes.own += shares[share].size_bytes;
    }
    all.push_back(bytes);
  }
  return all;
}

Footprint measure_footprint(Archive& archive, std::span<const SessionEntry> sessions) {
  Survey survey(archive);
  for (const SessionEntry& entry : sessions) survey.add(entry);
  return survey.finish();
}

}  // namespace kvtrie
