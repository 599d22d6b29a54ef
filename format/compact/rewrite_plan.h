#pragma once

#include <bitset>
#include <unordered_map>

#include "format/trie/profile_store.h"
#include "format/trie/section_path.h"
#include "format/trie/segment_coder.h"

namespace kvtrie {

// Returns whether such a segment's rows are never coded afresh, and so never merged with others.
inline bool keeps_blocks(const Coding& coding) { return coding.lossy || coding.is_modelled(); }

// Plans which new segments the used rows of an archive's old ones go to, and what those are coded
// against. It reads records, and no rows.
class RewritePlan {
 public:
  struct OldSegment;

  // A strand is consecutive used rows of an old segment, and says where they go.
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
    std::shared_ptr<const OpenSegment> open;
    uint32_t position = 0;  // of its first row, in the first session that was seen to use it
    Coding alone;           // the coding of those of its rows that get no base
    std::bitset<kMaxBlockRows> used;
    uint32_t marked_above = 0;  // This many rows of the path before it are known to be marked.
    std::vector<Strand> strands;
    bool visited = false;
    bool placed = false;
  };

  struct NewPlace {
    size_t group = 0;
    uint32_t rows = 0;  // 0 for the root, or for none
  };

  // A group is the strands that become one new segment. Its parent and base are in earlier groups,
  // and are not filled in.
  struct Group {
    NewPlace parent;
    NewPlace base;
    std::vector<Strand> strands;
    Segment segment;

    const std::vector<PlaneShape>& shapes() const { return *strands.front().old->shapes; }
  };

  // Without `recoding`, rows keep the profile and coding level that they have.
  RewritePlan(Archive& from, const CodingOptions* recoding) : from_(from), recoding_(recoding) {}

  // Marks the session's rows as used. Merged segments follow the paths of the sessions that are
  // marked first.
  void mark(const Session& session);
  void merge_nothing() { merges_ = false; }

  // Plans to cut only the segments that are mostly unused, as far as `most_bytes` of rows are then
  // written. Returns the share of all segments' rows that this frees. It must
  // come after the last `mark`.
  double keep_well_used_segments(uint64_t most_bytes);
  // Returns the new segments. It must come after the last `mark`.
  std::vector<Group>& make_groups();
  // Returns where an old place will be, or the root if the row before it is not kept.
  NewPlace new_place(TriePlace place) const;

 private:
  struct SectionUse {
    std::shared_ptr<const std::vector<PlaneShape>> shapes;
    uint32_t first_position = 0;
    std::optional<Coding> wanted;  // if its rows are to be recoded
  };

  std::vector<Piece> unmarked_pieces(std::span<const Span> spans);
  void mark_piece(const Piece& piece, const SectionUse& use);
  void place_with_ancestors(OldSegment& last);
  void place(OldSegment& old, uint32_t begin, uint32_t end);
  NewPlace find_base(TriePlace old_base, uint32_t begin, uint32_t end) const;
  bool joins(NewPlace parent, NewPlace base, const OldSegment& old, uint32_t rows) const;

  Archive& from_;
  const CodingOptions* recoding_;
  std::unordered_map<Digest, OldSegment, DigestHash> old_;
  std::vector<OldSegment*> order_;
  std::vector<Group> groups_;
  bool merges_ = true;
  // For each base that is not kept, this has the near-copies that take its place, counted in its
  // rows.
  std::unordered_map<Digest, std::vector<Strand>, DigestHash> heirs_;
};

}  // namespace kvtrie
