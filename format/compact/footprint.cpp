#include "format/compact/footprint.h"

#include <algorithm>
#include <numeric>
#include <unordered_set>

#include "format/compact/ownership.h"
#include "format/records/content_hash.h"
#include "format/trie/span_tree.h"

namespace kvtrie {
namespace {

// These are the sizes of an entry of the index with its part of the nodes above, and the three or
// so entries that a session has among the tokens.
constexpr uint64_t kIndexEntryBytes = 24;
constexpr uint64_t kLinkEntryBytes = 40;
constexpr uint64_t kTokenEntriesBytes = 100;
// Short segments code badly, but compaction merges them, and then even q8_0 comes to this ratio.
constexpr uint32_t kShortRows = 16;
constexpr double kMergedRatio = 0.85;

using Node = Forest::Node;
using PlacedSpan = SpanTree::PlacedSpan;

void describe_cache(const CacheLayout& layout, Footprint::Holder& holder) {
  holder.cached_tokens = holder.info.tokens.value_or(0);
  RowSums parts;
  for (const Section& section : layout.sections) {
    parts.push_back(block_id_of({.planes = section.plane_shapes(), .rows = 0}, {}));
    if (parts.size() != 2) continue;
    holder.shape_key = parts.back();
    holder.cached_tokens = std::min(holder.cached_tokens, section.first_position + section.rows);
  }
  for (const Section& section : layout.sections)
    parts.push_back({.low = section.first_position == 0 ? 0U : 1U});
  for (const Array& array : layout.arrays) {
    if (array.type != ElementType::kBytes) parts.push_back({.high = array.size_bytes});
  }
  holder.layout_key = digest_of(bytes_of(parts));
}

class Survey {
 public:
  Survey(Archive& archive, Granularity granularity)
      : archive_(archive), keeps_segments_(granularity == Granularity::kSegments), tree_(archive) {}

  Footprint run(std::span<const SessionEntry> sessions) {
    std::vector<std::optional<Pending>> all(sessions.size());
    for (size_t s = 0; s < sessions.size(); ++s)
      survives_damage([&] { all[s] = read(sessions[s]); });
    tree_.add_bases();
    tree_.cut();
    result_.runs = tree_.runs();
    add_runs();
    for (size_t s = 0; s < sessions.size(); ++s) {
      if (std::optional<Pending>& pending = all[s]; pending && is_whole(*pending)) {
        hold(*pending);
        result_.sessions.push_back(std::move(pending->holder));
      } else {
        result_.unreadable.push_back(sessions[s].name);
      }
    }
    measure_held_shares();
    count_stored_bytes();
    for (const RecordHeader& note : archive_.notes())
      result_.note_bytes += kRecordHeaderBytes + note.payload_bytes + kIndexEntryBytes;
    return std::move(result_);
  }

 private:
  struct Pending {
    Footprint::Holder holder;
    std::vector<PlacedSpan> spans;
    std::optional<PlacedSpan> last_tokens;
    std::optional<PlacedSpan> last_rows;
    std::vector<std::pair<Digest, Content>> chunks;
  };

  Pending read(const SessionEntry& entry) {
    const Session session = archive_.read_session(entry);
    const CacheLayout& layout = session.layout;
    Pending pending{
        .holder = {.info = session.info, .has_surprisals = !session.surprisals.empty()}};
    describe_cache(layout, pending.holder);
    pending.holder.record_bytes =
        read_record_header(archive_.file(), entry.offset, archive_.size_bytes())
            .value_or(RecordHeader())
            .payload_bytes +
        kRecordHeaderBytes + kIndexEntryBytes + entry.name.size() +
        (layout.has_tokens && !session.info.is_tokens_only() ? kTokenEntriesBytes : 0);
    const size_t path_section =
        layout.has_tokens && layout.sections.size() > 1 && !layout.sections[1].sliding ? 1 : 0;
    for (size_t s = 0; s < layout.sections.size(); ++s) {
      for (const PlacedSpan& span : tree_.add(session, s)) {
        pending.spans.push_back(span);
        if (s == path_section) pending.last_rows = span;
        if (s != 0 || !layout.has_tokens) continue;
        pending.last_tokens = span;
        token_shapes_ = tree_.entry(span.bottom).shapes;
      }
    }
    for (size_t a = 0; a < layout.arrays.size(); ++a) {
      const bool typed = layout.arrays[a].type != ElementType::kBytes;
      for (const Chunk& chunk : session.chunks[a]) {
        for (const Digest block : chunk.blocks())
          pending.chunks.emplace_back(block, typed ? Content::kStates : Content::kOpaque);
      }
    }
    return pending;
  }

  // The runs come first among the shares, and then the path to each, in the same order.
  uint32_t path_to(Node run) const { return tree_.runs().size() + run; }

  // Returns the share of a chunk or a profile.
  uint32_t share_of(Digest id, Content content) {
    const auto [place, is_new] = share_by_id_.try_emplace(id, result_.shares.size());
    if (is_new) {
      result_.shares.push_back({.content = content, .id = id});
      ids_.push_back(id);
    }
    return place->second;
  }

  const Profile* profile_of(Digest id) {
    const auto [place, is_new] = profiles_.try_emplace(id);
    std::optional<Profile>& profile = place->second;
    if (is_new) survives_damage([&] { profile = archive_.read_profile(id); });
    return profile ? &*profile : nullptr;
  }

  bool lacks_records(const SpanTree::Entry& entry) {
    const auto lacks_profile = [&](const SpanTree::Entry& coded) {
      return coded.segment->coding.profile && profile_of(coded.segment->coding.profile) == nullptr;
    };
    if (!entry.segment || lacks_profile(entry)) return true;
    return entry.segment->coding.has_base() &&
           (entry.base == Forest::kRoot || lacks_profile(tree_.entry(entry.base)));
  }

  bool is_whole(const Pending& pending) const {
    return std::ranges::all_of(pending.spans, [&](const PlacedSpan& span) {
      return nearest_broken_[span.bottom] < span.top;
    });
  }

  // Returns the run of its base that stands for this row of the segment.
  Node base_run(const SpanTree::Entry& entry, uint32_t row) const {
    return tree_.run_at(entry.base, entry.segment->coding.base.rows - 1 + row);
  }

  void add_runs() {
    nearest_broken_.resize(tree_.segments().size());
    for (Node node = 1; node < tree_.segments().size(); ++node) {
      nearest_broken_[node] =
          lacks_records(tree_.entry(node)) ? node : nearest_broken_[tree_.segments().parent(node)];
    }
    result_.shares.resize(size_t{2} * tree_.runs().size());
    for (Node node = 1; node < tree_.runs().size(); ++node) {
      const SpanTree::Run& run = tree_.run(node);
      const SpanTree::Entry& entry = tree_.entry(run.segment);
      const Coding& coding = entry.segment->coding;
      Footprint::Share share{
          .rows = run.end - run.begin, .depth = entry.rows_above + run.end, .id = entry.id};
      // A segment that stays whole is charged to its first run.
      if (keeps_segments_ && node != entry.first_run) share.needs.push_back(entry.first_run);
      if (entry.shapes == token_shapes_) share.content = Content::kTokens;
      if (coding.is_modelled()) share.content = Content::kModelledRows;
      if (coding.lossy)
        share.content = coding.refines() ? Content::kRefinements : Content::kLossyRows;
      if (coding.profile) share.needs.push_back(share_of(coding.profile, Content::kProfiles));
      if (entry.base != Forest::kRoot) {
        for (Node base = base_run(entry, run.begin); base <= base_run(entry, run.end - 1); ++base)
          share.needs.push_back(base);
      }
      result_.shares[node] = std::move(share);
      result_.shares[path_to(node)].needs = {node, path_to(tree_.runs().parent(node))};
    }
  }

  // The longest span that begins with a given run at the root is held as a path. Any other span is
  // held run by run, as far as it lies off those paths, so that nothing is held twice.
  void hold(Pending& pending) {
    const Forest& runs = tree_.runs();
    Footprint::Holder& holder = pending.holder;
    std::ranges::stable_sort(pending.spans, std::greater(), [&](const PlacedSpan& span) {
      return tree_.begins_at_root(span) ? tree_.entry(span.bottom).rows_above + span.end : 0;
    });
    std::vector<Node> paths;
    const auto is_on_path = [&](Node run) {
      return std::ranges::any_of(paths, [&](Node last) { return runs.contains(run, last); });
    };
    for (const PlacedSpan& span : pending.spans) {
      const Node first = tree_.first_run(span);
      Node run = tree_.last_run(span);
      if (tree_.begins_at_root(span) && !is_on_path(first)) {
        paths.push_back(run);
        holder.shares.push_back(path_to(run));
      }
      for (; run >= first && !is_on_path(run); run = runs.parent(run)) holder.shares.push_back(run);
    }
    for (const auto& [id, content] : pending.chunks) holder.shares.push_back(share_of(id, content));
    std::ranges::sort(holder.shares);
    holder.shares.erase(std::ranges::unique(holder.shares).begin(), holder.shares.end());
    if (pending.last_tokens) holder.last_tokens = tree_.last_run(*pending.last_tokens);
    if (const std::optional<PlacedSpan>& span = pending.last_rows) {
      const SpanTree::Entry& last = tree_.entry(span->bottom);
      holder.last_rows =
          last.segment->coding.refines() ? base_run(last, span->end - 1) : tree_.last_run(*span);
    }
  }

  // A block that several segments or chunks have in common counts for the first.
  uint64_t block_bytes(Digest id) {
    if (!counted_.insert(id).second) return 0;
    return archive_.find_block(id).value_or(RecordHeader()).payload_bytes + kRecordHeaderBytes +
           kIndexEntryBytes;
  }

  uint64_t segment_bytes(const SpanTree::Entry& entry) {
    const Segment& segment = *entry.segment;
    uint64_t size_bytes =
        kRecordHeaderBytes + encode_segment(segment).size() + kIndexEntryBytes +
        kLinkEntryBytes * ((segment.source.rows != 0 ? 2 : 1) + segment.anchors.size());
    for (const Band& band : segment.bands) size_bytes += block_bytes(band.block);
    if (keeps_segments_ || segment.parent.rows == 0 || segment.rows >= kShortRows ||
        segment.coding.is_modelled())
      return size_bytes;
    const BlockShape raw{.planes = *entry.shapes, .rows = segment.rows};
    return std::min(size_bytes,
                    static_cast<uint64_t>(kMergedRatio * static_cast<double>(raw.size_bytes())));
  }

  uint64_t profile_bytes(const Profile& profile) {
    uint64_t size_bytes = kRecordHeaderBytes + encode_profile(profile).size() + kIndexEntryBytes +
                          2 * kLinkEntryBytes;
    for (const StoredPredictor& predictor : profile.predictors) {
      for (const Chunk& chunk : predictor.chunks) size_bytes += block_bytes(chunk.block);
    }
    return size_bytes;
  }

  void measure_held_shares() {
    const Ownership ownership(result_);
    Node measured = Forest::kRoot;
    uint64_t size_bytes = 0;
    for (Node node = 1; node < tree_.runs().size(); ++node) {
      if (ownership.owner(node) == Ownership::kNobody) continue;
      const Node segment = tree_.run(node).segment;
      const SpanTree::Entry& entry = tree_.entry(segment);
      if (std::exchange(measured, segment) != segment) size_bytes = segment_bytes(entry);
      Footprint::Share& share = result_.shares[node];
      share.size_bytes = keeps_segments_ ? std::exchange(size_bytes, 0)
                                         : size_bytes * share.rows / entry.segment->rows;
    }
    for (const Digest id : ids_) {
      const uint32_t number = share_by_id_.at(id);
      if (ownership.owner(number) == Ownership::kNobody) continue;
      Footprint::Share& share = result_.shares[number];
      const Profile* const profile = share.content == Content::kProfiles ? profile_of(id) : nullptr;
      share.size_bytes = profile != nullptr ? profile_bytes(*profile) : block_bytes(id);
    }
  }

  void count_stored_bytes() {
    // Each share's total has those of the shares that it needs, of which profiles stay 0.
    const std::vector<Footprint::Share>& shares = result_.shares;
    std::vector<uint64_t> totals(shares.size());
    for (size_t s = 0; s < shares.size(); ++s)
      totals[s] = shares[s].content == Content::kProfiles ? 0 : shares[s].size_bytes;
    for (size_t s = 0; s < shares.size(); ++s) {
      for (const uint32_t needed : shares[s].needs) totals[s] += totals[needed];
    }
    for (Footprint::Holder& holder : result_.sessions) {
      holder.stored_bytes = holder.record_bytes;
      for (const uint32_t share : holder.shares) holder.stored_bytes += totals[share];
    }
  }

  Archive& archive_;
  bool keeps_segments_;
  SpanTree tree_;
  Footprint result_;
  const std::vector<PlaneShape>* token_shapes_ = nullptr;
  // For each segment, this is the nearest from there upwards that lacks a record that it needs.
  std::vector<Node> nearest_broken_;
  std::unordered_map<Digest, std::optional<Profile>, DigestHash> profiles_;
  std::unordered_map<Digest, uint32_t, DigestHash> share_by_id_;
  std::vector<Digest> ids_;  // These are its keys, in the order of their shares.
  std::unordered_set<Digest, DigestHash> counted_;
};

}  // namespace

std::array<uint64_t, kContentKinds> Footprint::bytes_by_content() const {
  std::array<uint64_t, kContentKinds> sizes{};
  uint64_t& records = sizes[static_cast<size_t>(Content::kRecords)] = kFirstRecordOffset;
  sizes[static_cast<size_t>(Content::kNotes)] = note_bytes;
  for (const Holder& holder : sessions) records += holder.record_bytes;
  for (const Share& share : shares) sizes[static_cast<size_t>(share.content)] += share.size_bytes;
  return sizes;
}

uint64_t Footprint::size_bytes() const {
  const std::array<uint64_t, kContentKinds> sizes = bytes_by_content();
  return std::accumulate(sizes.begin(), sizes.end(), uint64_t{0});
}

std::vector<Footprint::SessionBytes> Footprint::bytes_by_session() const {
  std::vector<SessionBytes> all;
  all.reserve(sessions.size());
  for (const Holder& holder : sessions)
    all.push_back({.stored = holder.stored_bytes, .own = holder.record_bytes});
  const Ownership ownership(*this);
  for (uint32_t s = 0; s < shares.size(); ++s) {
    if (ownership.owner(s) < all.size() && shares[s].content != Content::kProfiles)
      all[ownership.owner(s)].own += shares[s].size_bytes;
  }
  return all;
}

Footprint measure_footprint(Archive& archive, std::span<const SessionEntry> sessions,
                            Granularity granularity) {
  return Survey(archive, granularity).run(sessions);
}

}  // namespace kvtrie
