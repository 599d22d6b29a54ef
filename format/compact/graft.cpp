#include "format/compact/graft.h"

#include <algorithm>
#include <set>

#include "format/session/session_writer.h"
#include "format/session/verify.h"

namespace kvtrie {
namespace {

// Returns an archive's profiles in the order in which they were stored. Of those that serve one
// model, the last is its choice.
std::vector<Digest> profiles_in_order(Archive& archive) {
  std::vector<Digest> ids = archive.profiles();
  std::ranges::sort(
      ids, {}, [&](Digest id) { return archive.find_profile(id).value_or(RecordHeader()).offset; });
  return ids;
}

class Graft {
 public:
  Graft(Archive& from, ArchiveWriter& to, Runtime& runtime)
      : from_(from), to_(to), runtime_(runtime), reader_(from, runtime), writer_(to, runtime) {}

  void run() {
    const std::vector<SessionEntry> entries = from_.sessions();
    // The longest session goes first, so that the others find their rows in its long segments.
    std::vector<std::pair<uint64_t, const SessionEntry*>> by_size;
    by_size.reserve(entries.size());
    for (const SessionEntry& entry : entries)
      by_size.emplace_back(from_.read_info(entry).source_bytes, &entry);
    std::ranges::stable_sort(by_size, std::greater(), [](const auto& pair) { return pair.first; });
    runtime_.progress.begin("adding", 2 * source_bytes_of(from_, entries));
    std::vector<SessionEntry> added;
    for (const auto& [size, entry] : by_size) {
      add(from_.read_session(*entry));
      added.push_back(to_.require_session(entry->name));
    }
    runtime_.progress.begin("verifying", source_bytes_of(from_, entries));
    for (const DamagedSession& damaged : find_damaged(to_, runtime_, added, VerifyDepth::kContent))
      fail(ErrorKind::kCorrupt, "the copy of '{}' failed its check: {}", damaged.name,
           damaged.cause);
    runtime_.progress.end();
  }

 private:
  void add(const Session& session) {
    const std::string& name = session.info.name;
    if (to_.find_session(name)) writer_.remove(name);
    const CodecTraits& codec = traits(session.info.codec);
    codec.keeps_exact_rows() && !codec.decodes_with_model ? pack_again(session)
                                                          : copy_coded(session);
    const Use use = from_.read_use(name);
    if (use.count > to_.read_use(name).count) to_.put_use(name, use);
  }

  // The rows take the target's profile, or else the one that they had.
  void pack_again(const Session& session) {
    const CodingOptions usual;
    for (const Section& section : session.layout.sections) {
      const Digest id = choose_coding(from_, usual, session.info.identity, section).profile;
      if (id && !choose_coding(to_, usual, session.info.identity, section).profile)
        copy_profile(id);
    }
    const std::unique_ptr<File> file = to_.file_system().create(to_.path());
    file->allocate(session.info.source_bytes);
    reader_.unpack(session, *file);
    // If release 1.0 reads both archives, it goes on doing so. The next level has the same
    // predictor, and no quick blocks.
    CodingOptions options{.codec = session.info.codec};
    if (((from_.features() | to_.features()) & kQuickFeature) == 0) ++options.level;
    SessionWriter writer(to_, runtime_, options);
    writer.inherit_nothing();
    writer.code_arrays_like(session);
    writer.pack(*file, session.layout, session.info, false, session.surprisals,
                reader_.read_tokens(session));
  }

  void copy_coded(Session session) {
    for (size_t s = 0; s < session.spans.size(); ++s) {
      if (s == 0 && session.layout.has_tokens && session.info.has_tokens_in_trie()) {
        session.spans[s] = insert_tokens(session);
        continue;
      }
      for (const Piece& piece : pieces_of(from_, session.spans[s])) {
        if (const Coding& coding = piece.segment->coding; coding.has_base())
          copy_segment(coding.base.segment);
        copy_segment(piece.id);
      }
    }
    for (const std::vector<Chunk>& chunks : session.chunks) {
      for (const Chunk& chunk : chunks) {
        for (const Digest block : chunk.blocks()) copy_block(block);
      }
    }
    writer_.put(session);
  }

  std::vector<Span> insert_tokens(const Session& session) {
    const std::vector<Token> tokens = reader_.read_tokens(session);
    const MemorySource list(bytes_of(tokens));
    const Section section = token_section(0, static_cast<uint32_t>(tokens.size()));
    SectionSource source(list, section);
    SectionPath path;
    insert_exact(to_, runtime_, source, {.options = {}, .identity = session.info.identity},
                 section.rows, path);
    return path.spans;
  }

  void copy_segment(Digest id) {
    if (!copied_.insert(id).second) return;
    const std::shared_ptr<const Segment> segment = from_.read_segment(id);
    if (segment->coding.profile) copy_profile(segment->coding.profile);
    for (const Band& band : segment->bands) copy_block(band.block);
    to_.put_segment(*segment);
  }

  void copy_block(Digest id) {
    runtime_.workers.run(1, [&](size_t, Workspace& space) {
      store_coded_block(to_, id, from_.read_block(id, space.content), space);
    });
    runtime_.progress.check_cancelled();
  }

  // The target's own profiles are entered again after it, so that they stay its choices.
  void copy_profile(Digest id) {
    if (!copied_.insert(id).second) return;
    const Profile profile = from_.read_profile(id);
    for (const StoredPredictor& predictor : profile.predictors) {
      for (const Chunk& chunk : predictor.chunks) copy_block(chunk.block);
    }
    if (to_.find_profile(id) && survives_damage([&] { to_.read_profile(id); })) return;
    const std::vector<Digest> own = profiles_in_order(to_);
    to_.put_profile(profile);
    for (const Digest other : own)
      survives_damage([&] { to_.put_profile(to_.read_profile(other)); });
  }

  Archive& from_;
  ArchiveWriter& to_;
  Runtime& runtime_;
  SessionReader reader_;
  SessionWriter writer_;
  std::set<Digest> copied_;  // These are ids of segments and of profiles.
};

}  // namespace

void graft(Archive& from, ArchiveWriter& to, Runtime& runtime) { Graft(from, to, runtime).run(); }

}  // namespace kvtrie
