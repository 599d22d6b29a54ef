#include "format/compact/rewrite_plan.h"

#include <algorithm>

namespace kvtrie {
namespace {

using Strand = RewritePlan::Strand;

// Returns the place after the first of those rows, if one strand has them all.
RewritePlan::NewPlace find_rows(std::span<const Strand> strands, uint32_t begin, uint32_t end) {
  for (const Strand& strand : strands) {
    if (begin >= strand.begin && end <= strand.end)
      return {.group = strand.group, .rows = strand.offset + begin - strand.begin + 1};
  }
  return {};
}

// Moves a strand's anchors to its new segment. Those that only marked the ends of segments are
// dropped where those ends are no more.
void move_anchors(const Strand& strand, std::vector<Anchor>& anchors) {
  const auto is_inner = [&](const Anchor& anchor) {
    return anchor.row != 0 &&
           (strand.old->position + strand.begin + anchor.row - strand.offset) % kAnchorStride != 0;
  };
  if (!anchors.empty() && is_inner(anchors.back())) anchors.pop_back();
  for (const Anchor& anchor : strand.old->segment->anchors) {
    if (anchor.row < strand.begin || anchor.row >= strand.end) continue;
    const Anchor moved{.row = strand.offset + anchor.row - strand.begin, .probe = anchor.probe};
    if (anchor.row + 1 == strand.end || anchor.row != 0 || !is_inner(moved))
      anchors.push_back(moved);
  }
}

}  // namespace

void RewritePlan::mark_piece(const Piece& piece, const SectionUse& use) {
  OldSegment& old = old_[piece.id];
  const Coding& own = piece.segment->coding;
  if (!old.segment) {
    old.segment = piece.segment;
    old.shapes = use.shapes;
    old.open = open_segment(from_, *piece.segment, *use.shapes);
    old.position = use.first_position + piece.row - piece.first;
    old.alone = use.wanted       ? use.wanted->moved_by(old.position)
                : own.has_base() ? old.open->base->coding.moved_by(own.base.rows - 1)
                                 : own;
    order_.push_back(&old);
  }
  // Only the model could cut a modelled segment.
  if (own.is_modelled()) old.used.set();
  // A lossy row may lean on any earlier one of its segment.
  const uint32_t first = own.lossy ? 0 : piece.first;
  old.used |=
      (~std::bitset<kMaxBlockRows>() >> (kMaxBlockRows - (piece.first + piece.count - first)))
      << first;
}

// Returns the spans' pieces, without those above the place where a span joins a marked path.
std::vector<Piece> RewritePlan::unmarked_pieces(std::span<const Span> spans) {
  std::vector<Piece> pieces;
  uint32_t first_row = 0;
  for (const Span& span : spans) {
    const auto start = static_cast<ptrdiff_t>(pieces.size());
    walk_up(from_, span, first_row + span.rows, [&](const Piece& piece) {
      if (pieces.size() == kMaxSegmentsInSection) refuse_piece_count(from_);
      pieces.push_back(piece);
      uint32_t& marked = old_[piece.id].marked_above;
      const uint32_t needed = piece.row - first_row;
      return std::exchange(marked, std::max(marked, needed)) < needed;
    });
    std::reverse(pieces.begin() + start, pieces.end());
    first_row += span.rows;
  }
  return pieces;
}

void RewritePlan::mark(const Session& session) {
  for (size_t s = 0; s < session.spans.size(); ++s) {
    const Section& section = session.layout.sections[s];
    SectionUse use{
        .shapes = std::make_shared<const std::vector<PlaneShape>>(section.plane_shapes()),
        .first_position = section.first_position};
    if (recoding_ != nullptr && !session.info.is_lossy())
      use.wanted = choose_coding(from_, *recoding_, session.info.identity, section);
    for (Piece piece : unmarked_pieces(session.spans[s])) {
      mark_piece(piece, use);
      const Coding coding = piece.segment->coding;
      if (!coding.refines()) continue;
      piece.id = coding.base.segment;
      piece.segment = from_.read_segment(piece.id);
      piece.first += coding.base.rows - 1;
      mark_piece(piece, use);
    }
  }
}

double RewritePlan::keep_well_used_segments(uint64_t most_bytes) {
  double all_bytes = 0;
  double freed_bytes = 0;
  for (OldSegment* const old : order_) {
    const uint64_t row_bytes = BlockShape{.planes = *old->shapes, .rows = 1}.size_bytes();
    const uint64_t rows = old->segment->rows;
    const uint64_t used_rows = old->used.count();
    all_bytes += static_cast<double>(rows * row_bytes);
    if (2 * used_rows <= rows && used_rows * row_bytes <= most_bytes) {
      most_bytes -= used_rows * row_bytes;
      freed_bytes += static_cast<double>((rows - used_rows) * row_bytes);
    } else if (!old->segment->coding.has_base()) {
      // One with a base cannot keep rows that its base may lose.
      old->used.set();
    }
  }
  return all_bytes != 0 ? freed_bytes / all_bytes : 0;
}

std::vector<RewritePlan::Group>& RewritePlan::make_groups() {
  for (OldSegment* const old : order_) place_with_ancestors(*old);
  return groups_;
}

RewritePlan::NewPlace RewritePlan::new_place(TriePlace place) const {
  const auto found = old_.find(place.segment);
  if (found == old_.end() || place.rows == 0) return {};
  return find_rows(found->second.strands, place.rows - 1, place.rows);
}

void RewritePlan::place_with_ancestors(OldSegment& last) {
  for (std::vector<OldSegment*> stack{&last}; !stack.empty();) {
    OldSegment& old = *stack.back();
    if (!std::exchange(old.visited, true)) {
      for (const TriePlace needed : {old.segment->coding.base, old.segment->parent}) {
        const auto found = old_.find(needed.segment);
        if (found != old_.end() && !found->second.visited) stack.push_back(&found->second);
      }
      continue;
    }
    stack.pop_back();
    if (std::exchange(old.placed, true)) continue;
    for (uint32_t begin = 0, end = 0; end < old.segment->rows; begin = end) {
      while (end < old.segment->rows && old.used[end] == old.used[begin]) ++end;
      if (old.used[begin]) place(old, begin, end);
    }
  }
}

RewritePlan::NewPlace RewritePlan::find_base(TriePlace old_base, uint32_t begin,
                                             uint32_t end) const {
  begin += old_base.rows - 1;
  end += old_base.rows - 1;
  NewPlace base;
  if (const auto kept = old_.find(old_base.segment); kept != old_.end())
    base = find_rows(kept->second.strands, begin, end);
  if (const auto heirs = heirs_.find(old_base.segment); base.rows == 0 && heirs != heirs_.end())
    base = find_rows(heirs->second, begin, end);
  return base;
}

bool RewritePlan::joins(NewPlace parent, NewPlace base, const OldSegment& old,
                        uint32_t rows) const {
  if (parent.rows == 0 || !merges_) return false;
  const Group& group = groups_[parent.group];
  if (keeps_blocks(group.segment.coding) || keeps_blocks(old.segment->coding)) return false;
  const uint32_t grid = segment_grid(*old.shapes);
  const bool bases_join = group.base.rows == 0 ? base.rows == 0
                                               : base.group == group.base.group &&
                                                     base.rows == group.base.rows + parent.rows;
  return parent.rows == group.segment.rows && parent.rows + rows <= grid &&
         old.position % grid != 0 && group.shapes() == *old.shapes && bases_join;
}

void RewritePlan::place(OldSegment& old, uint32_t begin, uint32_t end) {
  const NewPlace parent = begin == 0 ? new_place(old.segment->parent) : NewPlace();
  const TriePlace old_base = old.segment->coding.base;
  NewPlace base = old_base.rows != 0 ? find_base(old_base, begin, end) : NewPlace();
  if (base.rows != 0 && groups_[base.group].shapes() != *old.shapes) base = {};
  size_t index = parent.group;
  if (!joins(parent, base, old, end - begin)) {
    index = groups_.size();
    groups_.push_back(
        {.parent = parent, .base = base, .segment = {.lead = begin == 0 ? old.segment->lead : 0}});
  }
  Group& group = groups_[index];
  const Strand strand{
      .old = &old, .begin = begin, .end = end, .group = index, .offset = group.segment.rows};
  old.strands.push_back(strand);
  group.strands.push_back(strand);
  group.segment.rows += end - begin;
  move_anchors(strand, group.segment.anchors);
  if (keeps_blocks(old.segment->coding)) {
    if (old_base.rows != 0 && base.rows == 0)
      fail(ErrorKind::kCorrupt, "a refinement does not fit its base");
    group.segment.coding = old.segment->coding;
    group.segment.source = old.segment->source;
    return group.segment.source.keep_first(group.segment.coding.origin.position, end);
  }
  if (base.rows != 0) return;
  if (!group.segment.coding.profile)
    group.segment.coding = old.alone.moved_by(begin - strand.offset);
  if (old_base.rows != 0) {
    Strand& heir = heirs_[old_base.segment].emplace_back(strand);
    heir.begin += old_base.rows - 1;
    heir.end += old_base.rows - 1;
  }
}

}  // namespace kvtrie
