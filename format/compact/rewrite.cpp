#include "format/compact/rewrite.h"

#include <algorithm>
#include <set>

#include "format/compact/rewrite_plan.h"
#include "format/session/token_index.h"
#include "format/session/verify.h"

namespace kvtrie {
namespace {

// A new segment is assembled this much at a time. An old block of few rows holds every plane, and
// is decoded once for each such part.
constexpr size_t kAssemblyBytes = size_t{16} << 20;
// Trimming gives new ids to all the segments below those that it cuts, so it waits for this share.
constexpr double kLeastTrimmedShare = 0.03;

using Group = RewritePlan::Group;
using Strand = RewritePlan::Strand;

std::vector<BandRun> parts_of(const OpenSegment& segment) {
  std::vector<BandRun> parts;
  size_t size_bytes = kAssemblyBytes;
  for (size_t b = 0; b < segment.bands.size(); ++b) {
    if (size_bytes + segment.bands[b].shape.size_bytes() > kAssemblyBytes) {
      parts.push_back({.first = b, .end = b});
      size_bytes = 0;
    }
    size_bytes += segment.bands[b].shape.size_bytes();
    ++parts.back().end;
  }
  return parts;
}

class Rewrite {
 public:
  Rewrite(Archive& from, ArchiveWriter& to, Runtime& runtime, const CodingOptions* recoding)
      : from_(from), to_(to), runtime_(runtime), recoding_(recoding), plan_(from, recoding) {}

  void run(std::span<const SessionEntry> sessions) {
    mark(sessions);
    groups_ = plan_.make_groups();
    copy_profiles();
    write_segments();
    SessionReader reader(to_, runtime_);
    TokenIndex tokens(to_, reader);
    std::vector<SessionEntry> copies;
    for (const SessionEntry& entry : sessions) {
      to_.put_session(moved(from_.read_session(entry)));
      copies.push_back(to_.require_session(entry.name));
      if (const Use use = from_.read_use(entry.name); use.count != 0) to_.put_use(entry.name, use);
    }
    tokens.add_all(copies);
  }

  // Here both archives are the same one. Names and tokens stay, and so does the table of tokens.
  bool trim(std::optional<uint64_t> most_bytes) {
    const std::vector<SessionEntry> sessions = from_.sessions();
    mark(sessions);
    plan_.merge_nothing();
    if (most_bytes && plan_.keep_well_used_segments(*most_bytes) < kLeastTrimmedShare) return false;
    groups_ = plan_.make_groups();
    write_segments();
    for (const SessionEntry& entry : sessions) {
      const Session old = from_.read_session(entry);
      if (const Session session = moved(old); session != old) to_.put_session(session);
    }
    return true;
  }

 private:
  // An assembly is the parts of a new segment that one thread makes.
  struct Assembly {
    Group* group;
    std::shared_ptr<const OpenSegment> open;
    std::vector<BandRun> parts;
  };

  void mark(std::span<const SessionEntry> sessions) {
    // The longest session goes first, so that merged segments follow its path.
    std::vector<std::pair<uint64_t, const SessionEntry*>> by_size;
    for (const SessionEntry& entry : sessions)
      by_size.emplace_back(from_.read_info(entry).source_bytes, &entry);
    std::ranges::stable_sort(by_size, std::greater(), [](const auto& pair) { return pair.first; });
    for (const auto& [size, entry] : by_size) {
      const Session session = from_.read_session(*entry);
      plan_.mark(session);
      for (const std::vector<Chunk>& chunks : session.chunks) {
        for (const Chunk& chunk : chunks) {
          for (const Digest block : chunk.blocks()) copied_.insert(block);
        }
      }
      runtime_.progress.check_cancelled();
    }
  }

  void write_segments() {
    write_blocks(false);
    write_blocks(true);
    for (Group& group : groups_) {
      group.segment.parent = trie_place(group.parent);
      group.segment.coding.base = trie_place(group.base);
      ids_.push_back(to_.put_segment(group.segment));
    }
  }

  Session moved(Session session) const {
    for (std::vector<Span>& spans : session.spans) {
      for (Span& span : spans) span.end = trie_place(plan_.new_place(span.end));
    }
    return session;
  }

  TriePlace trie_place(RewritePlan::NewPlace place) const {
    return place.rows == 0 ? TriePlace()
                           : TriePlace{.segment = ids_[place.group], .rows = place.rows};
  }

  // Copies the profiles that are used, in the order in which they were stored, since the last one
  // is the archive's choice.
  void copy_profiles() {
    const ProfileFile* const given = recoding_ != nullptr ? recoding_->profile : nullptr;
    std::set<Digest> used;
    for (const Group& group : groups_) {
      if (group.segment.coding.profile) used.insert(group.segment.coding.profile);
    }
    const bool uses_given = given != nullptr && used.erase(given->id()) != 0;
    std::vector<Digest> ids(used.begin(), used.end());
    std::ranges::sort(
        ids, {}, [&](Digest id) { return from_.find_profile(id).value_or(RecordHeader()).offset; });
    // Lossy sessions may use only a part of the given profile, which then heals the stored copy.
    const std::optional<ProfileFile> part =
        given != nullptr ? std::optional(needed_part(to_, *given, true)) : std::nullopt;
    for (const Digest id : ids) {
      if (part && part->id() == id) {
        store_profile(to_, runtime_, *part);
        continue;
      }
      const Profile profile = from_.read_profile(id);
      for (const StoredPredictor& predictor : profile.predictors) {
        for (const Chunk& chunk : predictor.chunks) spare_.insert(chunk.block);
      }
      to_.put_profile(profile);
    }
    if (uses_given) store_profile(to_, runtime_, *given);
  }

  std::shared_ptr<const OpenSegment> open(Group& group) const {
    std::shared_ptr<const OpenSegment> base;
    if (group.base.rows != 0)
      base = std::make_shared<const OpenSegment>(groups_[group.base.group].segment, group.shapes(),
                                                 nullptr);
    group.segment.coding.base.rows = group.base.rows;
    return std::make_shared<const OpenSegment>(group.segment, group.shapes(), std::move(base));
  }

  // Bases are written first, since a near-copy's blocks depend on theirs.
  void write_blocks(bool near_copies) {
    std::vector<Assembly> assemblies;
    for (Group& group : groups_) {
      if ((group.base.rows != 0) != near_copies) continue;
      const RewritePlan::OldSegment& old = *group.strands.front().old;
      group.segment.bands = keeps_blocks(group.segment.coding)
                                ? old.segment->bands
                                : plan_bands(group.shapes(), group.segment.rows);
      const std::shared_ptr<const OpenSegment> fresh = open(group);
      if (group.strands.size() == 1 && fresh->rows() == old.open->rows() &&
          fresh->bands.front().chain == old.open->bands.front().chain &&
          (fresh->is_chain() || recoding_ == nullptr)) {
        group.segment.bands = old.segment->bands;
        for (const Band& band : group.segment.bands) copied_.insert(band.block);
      } else if (fresh->is_chain() || old.open->is_chain()) {
        assemblies.push_back({.group = &group, .open = fresh, .parts = parts_of(*fresh)});
      } else {
        for (const BandRun part : parts_of(*fresh))
          assemblies.push_back({.group = &group, .open = fresh, .parts = {part}});
      }
    }
    copy_blocks();
    runtime_.workers.run(assemblies.size(), [&](size_t a, Workspace& space) {
      if (assemblies[a].open->coding.lossy) return carry_lossy(assemblies[a], space);
      assemble(assemblies[a], space);
    });
  }

  // Blocks are copied in the order in which they lie, which keeps a session's blocks together.
  void copy_blocks() {
    if (&from_ == &to_) return;
    std::vector<std::pair<uint64_t, Digest>> blocks;
    for (const auto* const ids : {&copied_, &spare_}) {
      for (const Digest id : *ids)
        blocks.emplace_back(from_.find_block(id).value_or(RecordHeader()).offset, id);
    }
    std::ranges::sort(blocks);
    runtime_.workers.run(blocks.size(), [&](size_t b, Workspace& space) {
      const Digest id = blocks[b].second;
      if (!copied_.contains(id) && !has_good_block(from_, id, space)) return;
      if (to_.claim_block(id)) to_.append_block(id, from_.read_block(id, space.coded));
      runtime_.progress.check_cancelled();
    });
    copied_.clear();
    spare_.clear();
  }

  // A lossy block's codes stay as they are. Its id changes with its last rows, or with its base's.
  void carry_lossy(const Assembly& assembly, Workspace& space) {
    const OpenSegment& old = *assembly.group->strands.front().old->open;
    const BandShape& band = assembly.open->bands.front();
    RowSums sums = SegmentDecoder(from_, old, space).band(0).sums;
    sums.resize(band.shape.rows);
    const ByteView coded = space.lossy.shorten(
        *load_basis(from_, old.coding, band.shape.planes),
        from_.read_block(old.bands.front().block, space.coded), old.rows(), band.shape.rows);
    assembly.group->segment.bands.front().block = block_id_of(band.shape, sums, band.chain);
    store_coded_block(to_, assembly.group->segment.bands.front().block, coded, space);
    runtime_.progress.check_cancelled();
  }

  // What older releases read stays so. An archive that has lost commits claims every feature.
  Effort effort_as_before(const Group& group, Workspace& space) {
    if ((from_.features() & kQuickFeature) == 0 || from_.health().commits_lost)
      return Effort::kUsual;
    // Blocks that are short, or coded with an aid, are never quick, whatever their writer wanted.
    const OpenSegment& old = *group.strands.front().old->open;
    if (group.strands.size() > 1 || old.is_chain()) return Effort::kQuick;
    const auto is_quick = [&](const BandShape& band) {
      return is_quick_block(from_.read_block(band.block, space.coded));
    };
    return std::ranges::any_of(old.bands, is_quick) ? Effort::kQuick : Effort::kUsual;
  }

  void assemble(const Assembly& assembly, Workspace& space) {
    Group& group = *assembly.group;
    const std::vector<BandShape>& bands = assembly.open->bands;
    SegmentEncoder encoder(
        to_, *assembly.open,
        recoding_ != nullptr ? recoding_->effort() : effort_as_before(group, space), space);
    std::optional<SegmentDecoder> decoder;
    for (const BandRun part : assembly.parts) {
      const size_t first_plane = bands[part.first].first_plane;
      std::vector<size_t> starts{0};  // of each plane in `content`
      for (size_t b = part.first; b < part.end; ++b) {
        for (size_t p = 0; p < bands[b].shape.planes.size(); ++p)
          starts.push_back(starts.back() + bands[b].shape.plane_bytes(p));
      }
      const ByteSpan content = space.content.take(starts.back());
      for (const Strand& strand : group.strands) {
        if (!decoder || group.strands.size() > 1)
          decoder.emplace(from_, *strand.old->open, space.for_source());
        for (size_t p = 0; p + 1 < starts.size(); ++p) {
          const size_t row_bytes = group.shapes()[first_plane + p].row_bytes;
          std::ranges::copy(
              decoder->plane(first_plane + p)
                  .subspan(strand.begin * row_bytes, (strand.end - strand.begin) * row_bytes),
              &content[starts[p] + strand.offset * row_bytes]);
        }
      }
      for (size_t b = part.first; b < part.end; ++b) {
        const ByteView bytes = content.subspan(starts[bands[b].first_plane - first_plane],
                                               bands[b].shape.size_bytes());
        group.segment.bands[b].block =
            encoder.store(b, bytes, row_sums_of(bands[b].shape, bands[b].first_plane, bytes));
        runtime_.progress.check_cancelled();
      }
    }
  }

  Archive& from_;
  ArchiveWriter& to_;
  Runtime& runtime_;
  const CodingOptions* recoding_;
  RewritePlan plan_;
  std::span<Group> groups_;
  std::vector<Digest> ids_;  // of the groups' segments
  // These blocks wait to be copied. A bad one of a profile is left out: if a session needs it, the
  // check at the end says so.
  std::unordered_set<Digest, DigestHash> copied_;
  std::unordered_set<Digest, DigestHash> spare_;
};

}  // namespace

bool trim_segments(ArchiveWriter& archive, Runtime& runtime, uint64_t most_bytes) {
  return Rewrite(archive, archive, runtime, nullptr).trim(most_bytes);
}

void trim_all_segments(ArchiveWriter& archive, Runtime& runtime) {
  Rewrite(archive, archive, runtime, nullptr).trim(std::nullopt);
}

void rewrite(Archive& from, std::span<const SessionEntry> sessions, ArchiveWriter& to,
             Runtime& runtime, const Recoding* recoding) {
  const std::vector<Repacking> repacked = plan_repacking(from, runtime, sessions, recoding);
  std::set<std::string> names;
  for (const Repacking& one : repacked) names.insert(one.session.info.name);
  std::vector<SessionEntry> kept(sessions.begin(), sessions.end());
  std::erase_if(kept, [&](const SessionEntry& entry) { return names.contains(entry.name); });
  const bool recodes_rows = recoding != nullptr && !recoding->only &&
                            recoding->options.codec.value_or(Codec::kExact) == Codec::kExact;
  to.transact([&] {
    Rewrite(from, to, runtime, recodes_rows ? &recoding->options : nullptr).run(kept);
    repack(from, repacked, to, runtime);
  });
  const std::vector<DamagedSession> damaged =
      find_damaged(to, runtime, to.sessions(), VerifyDepth::kContent);
  if (!damaged.empty()) {
    fail(ErrorKind::kCorrupt, "the copy of '{}' failed its check: {}", damaged.front().name,
         damaged.front().cause);
  }
}

}  // namespace kvtrie
