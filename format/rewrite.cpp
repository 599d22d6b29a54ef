#include "format/rewrite.h"

#include <algorithm>
#include <bitset>

#include "format/block_store.h"
#include "format/prefix_trie.h"
#include "format/session_writer.h"
#include "format/verify.h"

namespace kvtrie {
namespace {

// A new segment is assembled this much at a time. An old block of few rows holds every plane, and
// is decoded once for each such part.
constexpr size_t kAssemblyBytes = size_t{16} << 20;

struct OldSegment;

// Consecutive used rows of an old segment, and where they go.
struct Strand {
  const OldSegment* old;
  uint32_t begin;
  uint32_t end;
  size_t group;
  uint32_t offset;  // in the group
};

struct OldSegment {
  std::shared_ptr<const Segment> segment;
  std::shared_ptr<const std::vector<PlaneShape>> shapes;
  uint32_t position = 0;  // of its first row, in the first session that was seen to use it
  std::bitset<kMaxBlockRows> used;
  std::vector<Strand> strands;
  bool visited = false;
};

struct NewPlace {
  size_t group = 0;
  uint32_t rows = 0;  // 0 for the root
};

// The strands that become one new segment.
struct Group {
  NewPlace parent;
  std::vector<Strand> strands;
  Segment segment;
  Digest id;

  const std::vector<PlaneShape>& shapes() const { return *strands.front().old->shapes; }
  bool is_copy() const {
    return strands.size() == 1 && segment.rows == strands.front().old->segment->rows;
  }
};

class Rewrite {
 public:
  Rewrite(Archive& from, ArchiveWriter& to, Workers& workers)
      : from_(from), to_(to), workers_(workers) {}

  void run(std::span<const SessionEntry> sessions) {
    // The longest session first, so that merged segments follow its path.
    std::vector<std::pair<uint64_t, const SessionEntry*>> by_size;
    for (const SessionEntry& entry : sessions)
      by_size.emplace_back(from_.read_info(entry).source_bytes, &entry);
    std::ranges::stable_sort(by_size, std::greater(), [](const auto& pair) { return pair.first; });
    for (const auto& [size, entry] : by_size) mark(from_.read_session(*entry));
    for (OldSegment* const old : order_) place_with_ancestors(*old);
    write_blocks();
    for (Group& group : groups_) {
      group.segment.parent = trie_place(group.parent);
      group.id = to_.put_segment(group.segment);
    }
    SessionWriter writer(to_, workers_);
    for (const SessionEntry& entry : sessions) {
      Session session = from_.read_session(entry);
      for (std::vector<Span>& spans : session.spans) {
        for (Span& span : spans) span.end = trie_place(new_place(span.end));
      }
      writer.put(session);
      if (const Use use = from_.read_use(entry.name); use.count != 0) to_.put_use(entry.name, use);
    }
  }

 private:
  void mark(const Session& session) {
    for (size_t s = 0; s < session.spans.size(); ++s) {
      const Section& section = session.layout.sections[s];
      const auto shapes = std::make_shared<const std::vector<PlaneShape>>(section.plane_shapes());
      for (const Piece& piece : pieces_of(from_, session.spans[s])) {
        OldSegment& old = old_[piece.id];
        if (!old.segment) {
          old.segment = piece.segment;
          old.shapes = shapes;
          old.position = section.first_position + piece.row - piece.first;
          order_.push_back(&old);
        }
        old.used |= (~std::bitset<kMaxBlockRows>() >> (kMaxBlockRows - piece.count)) << piece.first;
      }
    }
    for (const std::vector<Chunk>& chunks : session.chunks) {
      for (const Chunk& chunk : chunks) copied_.insert(chunk.block);
    }
    workers_.advance(0);
  }

  // The root, if the row before that place is not kept.
  NewPlace new_place(TriePlace place) const {
    const auto found = old_.find(place.segment);
    if (found == old_.end()) return {};
    for (const Strand& strand : found->second.strands) {
      if (place.rows > strand.begin && place.rows <= strand.end) {
        return {.group = strand.group, .rows = strand.offset + place.rows - strand.begin};
      }
    }
    return {};
  }

  TriePlace trie_place(NewPlace place) const {
    return place.rows == 0 ? TriePlace()
                           : TriePlace{.segment = groups_[place.group].id, .rows = place.rows};
  }

  void place_with_ancestors(OldSegment& last) {
    std::vector<OldSegment*> chain;
    for (OldSegment* old = &last; old != nullptr && !std::exchange(old->visited, true);) {
      chain.push_back(old);
      const auto parent = old_.find(old->segment->parent.segment);
      old = parent == old_.end() ? nullptr : &parent->second;
    }
    for (auto old = chain.rbegin(); old != chain.rend(); ++old) {
      for (uint32_t begin = 0, end = 0; end < (*old)->segment->rows; begin = end) {
        while (end < (*old)->segment->rows && (*old)->used[end] == (*old)->used[begin]) ++end;
        if ((*old)->used[begin]) place(**old, begin, end);
      }
    }
  }

  bool joins(NewPlace parent, const OldSegment& old, uint32_t rows) const {
    if (parent.rows == 0) return false;
    const Group& group = groups_[parent.group];
    const uint32_t grid = segment_grid(*old.shapes);
    return parent.rows == group.segment.rows && parent.rows + rows <= grid &&
           old.position % grid != 0 && group.shapes() == *old.shapes;
  }

  void place(OldSegment& old, uint32_t begin, uint32_t end) {
    const NewPlace parent = begin == 0 ? new_place(old.segment->parent) : NewPlace();
    size_t index = parent.group;
    if (!joins(parent, old, end - begin)) {
      index = groups_.size();
      Group& fresh = groups_.emplace_back();
      fresh.parent = parent;
      fresh.segment.lead = begin == 0 ? old.segment->lead : 0;
    }
    Group& group = groups_[index];
    const Strand strand{
        .old = &old, .begin = begin, .end = end, .group = index, .offset = group.segment.rows};
    old.strands.push_back(strand);
    group.strands.push_back(strand);
    group.segment.rows += end - begin;
    // Anchors that only marked the ends of segments go, where those ends are no more.
    std::vector<Anchor>& anchors = group.segment.anchors;
    const auto is_inner = [&](const Anchor& anchor) {
      return anchor.row != 0 &&
             (old.position + begin + anchor.row - strand.offset) % kAnchorStride != 0;
    };
    if (!anchors.empty() && is_inner(anchors.back())) anchors.pop_back();
    for (const Anchor& anchor : old.segment->anchors) {
      if (anchor.row < begin || anchor.row >= end) continue;
      const Anchor moved{.row = strand.offset + anchor.row - begin, .probe = anchor.probe};
      if (anchor.row + 1 == end || anchor.row != 0 || !is_inner(moved)) anchors.push_back(moved);
    }
  }

  // Bands `first` up to `end` of a new segment.
  struct Assembly {
    Group* group;
    size_t first;
    size_t end;
  };

  void write_blocks() {
    std::vector<Assembly> assemblies;
    for (Group& group : groups_) {
      if (group.is_copy()) {
        group.segment.bands = group.strands.front().old->segment->bands;
        for (const Band& band : group.segment.bands) copied_.insert(band.block);
        continue;
      }
      group.segment.bands = plan_bands(group.shapes(), group.segment.rows);
      size_t size_bytes = kAssemblyBytes;
      size_t index = 0;
      for (const BandShape& band : band_shapes(group.segment, group.shapes())) {
        if (size_bytes + band.shape.size_bytes() > kAssemblyBytes) {
          assemblies.push_back({.group = &group, .first = index, .end = index});
          size_bytes = 0;
        }
        size_bytes += band.shape.size_bytes();
        assemblies.back().end = ++index;
      }
    }
    copy_blocks();
    std::vector<std::vector<Digest>> ids(assemblies.size());
    workers_.run(assemblies.size(),
                 [&](size_t a, Workspace& space) { ids[a] = assemble(assemblies[a], space); });
    for (size_t a = 0; a < assemblies.size(); ++a) {
      for (size_t b = 0; b < ids[a].size(); ++b)
        assemblies[a].group->segment.bands[assemblies[a].first + b].block = ids[a][b];
    }
  }

  // In the order in which they lie, which keeps a session's blocks together.
  void copy_blocks() {
    std::vector<std::pair<uint64_t, Digest>> blocks;
    blocks.reserve(copied_.size());
    for (const Digest id : copied_)
      blocks.emplace_back(from_.find_block(id).value_or(RecordHeader()).offset, id);
    std::ranges::sort(blocks);
    workers_.run(blocks.size(), [&](size_t b, Workspace& space) {
      to_.claim_block(blocks[b].second);
      to_.append_block(blocks[b].second, from_.read_block(blocks[b].second, space.coded));
      workers_.advance(0);
    });
  }

  std::vector<Digest> assemble(const Assembly& assembly, Workspace& space) {
    const Group& group = *assembly.group;
    const std::vector<BandShape> all_bands = band_shapes(group.segment, group.shapes());
    const std::span<const BandShape> bands =
        std::span(all_bands).subspan(assembly.first, assembly.end - assembly.first);
    const size_t first_plane = bands.front().first_plane;
    std::vector<size_t> starts{0};  // of each plane in `content`
    for (const BandShape& band : bands) {
      for (size_t p = 0; p < band.shape.planes.size(); ++p)
        starts.push_back(starts.back() + band.shape.plane_bytes(p));
    }
    const size_t end_plane = first_plane + starts.size() - 1;
    const ByteSpan content = space.content.take(starts.back());
    for (const Strand& strand : group.strands) {
      for (const BandShape& old : band_shapes(*strand.old->segment, group.shapes())) {
        if (old.first_plane >= end_plane ||
            old.first_plane + old.shape.planes.size() <= first_plane)
          continue;
        ByteView rows = load_block(from_, old, space).content;
        for (size_t p = 0; p < old.shape.planes.size();
             rows = rows.subspan(old.shape.plane_bytes(p++))) {
          const size_t plane = old.first_plane + p;
          const size_t row_bytes = old.shape.planes[p].row_bytes;
          if (plane < first_plane || plane >= end_plane) continue;
          std::ranges::copy(
              rows.subspan(strand.begin * row_bytes, (strand.end - strand.begin) * row_bytes),
              &content[starts[plane - first_plane] + strand.offset * row_bytes]);
        }
      }
    }
    std::vector<Digest> ids;
    for (const BandShape& band : bands) {
      const ByteView bytes =
          content.subspan(starts[band.first_plane - first_plane], band.shape.size_bytes());
      ids.push_back(block_id_of(band.shape, row_sums_of(band.shape, band.first_plane, bytes)));
      store_block(to_, ids.back(), band.shape, bytes, space);
    }
    workers_.advance(0);
    return ids;
  }

  Archive& from_;
  ArchiveWriter& to_;
  Workers& workers_;
  std::unordered_map<Digest, OldSegment, DigestHash> old_;
  std::vector<OldSegment*> order_;
  std::vector<Group> groups_;  // parents first
  std::unordered_set<Digest, DigestHash> copied_;
};

}  // namespace

void rewrite(Archive& from, std::span<const SessionEntry> sessions, ArchiveWriter& to,
             Workers& workers) {
  to.transact([&] { Rewrite(from, to, workers).run(sessions); });
  const std::vector<DamagedSession> damaged =
      find_damaged(to, workers, to.sessions(), VerifyDepth::kContent);
  if (!damaged.empty()) {
    fail(ErrorKind::kCorrupt, "the copy of '{}' failed its check: {}", damaged.front().name,
         damaged.front().cause);
  }
}

}  // namespace kvtrie
