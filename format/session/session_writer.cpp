#include "format/session/session_writer.h"

#include <algorithm>

#include "format/codecs/session_codec.h"
#include "format/records/row_io.h"
#include "format/records/skeleton.h"
#include "format/session/previous_turn.h"
#include "format/session/provenance.h"
#include "format/session/tokens_only.h"
#include "format/session/verify.h"
#include "format/trie/block_store.h"

namespace kvtrie {
namespace {

// A longer gap is shared by content like any array; a shorter one stays in the session's record.
constexpr uint64_t kLongestInlineGap = 4096;

[[noreturn]] void refuse_other_bytes(const ArchiveWriter& archive, std::string_view name) {
  fail(ErrorKind::kInvalidArgument, Remedy::kReplaceSession,
       "{} already has a session '{}' with other bytes", archive.path().string(), name);
}

std::string manner_of(const SessionInfo& info) {
  const std::string manner(traits(info.codec).manner);
  return info.is_lossy() ? fmt::format("{}, at a KL of {}", manner, info.max_kl) : manner;
}

// Returns what is known of a session that is packed again with the same bytes.
SessionInfo merged(const SessionInfo& old, SessionInfo fresh, bool replace) {
  if (!fresh.identity.is_known()) {
    const ModelIdentity given = std::exchange(fresh.identity, old.identity);
    if (given.rotation != Rotation::kUnknown) fresh.identity.rotation = given.rotation;
    if (given.kv_heads != 0) fresh.identity.kv_heads = given.kv_heads;
  } else if (old.identity.is_known() && !old.identity.is_same_model(fresh.identity) && !replace) {
    fail(ErrorKind::kModelMismatch, Remedy::kRecordModel, "'{}' is recorded as made by {}, not {}",
         old.name, old.identity.describe(), fresh.identity.describe());
  }
  if (fresh.identity.rotation == Rotation::kUnknown)
    fresh.identity.rotation = old.identity.rotation;
  fresh.labels.insert(old.labels.begin(), old.labels.end());
  fresh.origin = origin_packed_again(old.origin, fresh.origin);
  fresh.source = old.source;
  fresh.modified_ns = old.modified_ns;
  fresh.stored_s = old.stored_s;
  return fresh;
}

}  // namespace

Digest SessionWriter::store_array(const Source& file, const Array& array,
                                  std::vector<Chunk>& chunks) {
  chunks = plan_chunks(file, array);
  std::vector<uint64_t> offsets{array.offset};
  for (const Chunk& chunk : chunks) offsets.push_back(offsets.back() + chunk.size_bytes);
  runtime_.workers.run(chunks.size(), [&](size_t c, Workspace& space) {
    const ChunkShape shape(array.type, chunks[c].size_bytes);
    const ByteSpan content = space.content.take(chunks[c].size_bytes);
    file.read(offsets[c], content);
    chunks[c].block = chunk_id_of(array.type, content);
    store_block(archive_, chunks[c].block, shape.block(), content, space,
                {.effort = options_.effort()});
    runtime_.progress.advance(content.size());
  });
  Digest digest;
  for (size_t c = 0; c < chunks.size(); ++c) digest += chunk_term(offsets[c], chunks[c].block);
  return digest;
}

// Returns the pieces of the session of this model and shape that has the most tokens in common.
std::vector<Piece> SessionWriter::near_pieces(const Session& session, size_t section,
                                              std::span<const Token> tokens) {
  const Section& ours = session.layout.sections[section];
  const auto usable = [&](const Session& other, uint32_t common) -> uint32_t {
    const std::vector<Section>& sections = other.layout.sections;
    if (other.info.codec != Codec::kExact || section >= sections.size() ||
        sections[section].plane_shapes() != ours.plane_shapes() ||
        sections[section].first_position > ours.first_position) {
      return 0;
    }
    return std::min(common, sections[section].first_position + sections[section].rows);
  };
  std::vector<Piece> pieces;
  survives_damage([&] {
    const std::optional<PrefixMatch> match = tokens_.search(session.info.identity, tokens, usable);
    if (!match) return;
    const uint32_t start = match->session.layout.sections[section].first_position;
    for (Piece piece : pieces_of(archive_, match->session.spans[section])) {
      const uint32_t begin = std::max(start + piece.row, ours.first_position);
      const uint32_t end = std::min(start + piece.row + piece.count, match->tokens);
      if (begin >= end) continue;
      piece.first += begin - (start + piece.row);
      piece.count = end - begin;
      piece.row = begin - ours.first_position;
      pieces.push_back(std::move(piece));
    }
  });
  return pieces;
}

// Some session begins with `known_tokens` of the tokens, whatever its rows.
void SessionWriter::store_section(const Source& file, Session& session, size_t section,
                                  std::span<const Token> tokens, uint32_t known_tokens,
                                  SectionPath& path) {
  const bool is_list = section == 0 && session.layout.has_tokens;
  const MemorySource list(bytes_of(tokens));
  const Section ours = is_list ? token_section(0, session.layout.sections[0].rows)
                               : session.layout.sections[section];
  SectionPlan plan{.index = section, .options = options_, .identity = session.info.identity};
  SectionSource source(is_list ? list : file, ours);
  plan.near_pieces = [&](uint32_t least_position) {
    return known_tokens >= least_position ? near_pieces(session, section, tokens)
                                          : std::vector<Piece>();
  };
  const SectionJob job{.archive = archive_,
                       .runtime = runtime_,
                       .file = file,
                       .source = source,
                       .plan = plan,
                       .tokens = tokens,
                       .info = session.info};
  if (session_codec(session.info.codec).store_section(job, path))
    session.info.origin = std::max(session.info.origin, Origin::kContinued);
}

std::vector<uint32_t> SessionWriter::store_content(const Source& file, Session& session,
                                                   std::span<const Token> tokens,
                                                   std::vector<SectionPath> paths) {
  const CacheLayout& layout = session.layout;
  Digest& digest = session.info.digest = {};
  session.info.tokens.reset();
  if (layout.has_tokens) session.info.tokens = layout.sections.front().rows;
  const Digest skeleton = pack_skeleton(file, layout, tokens, session.skeleton);
  if (session.skeleton.size() <= kMaxSessionBodyBytes) {
    NullSink nowhere;
    if (unpack_skeleton(session.skeleton, layout, tokens, nowhere) != skeleton) {
      fail(ErrorKind::kCorrupt, "the skeleton of '{}' failed its check; nothing was stored",
           session.info.name);
    }
  }
  digest += skeleton;
  std::vector<uint32_t> shared_rows;
  for (size_t s = 0; s < layout.sections.size(); ++s) {
    const uint32_t known_tokens = s != 0 && layout.has_tokens ? shared_rows.front() : 0;
    store_section(file, session, s, tokens, known_tokens, paths[s]);
    session.spans.push_back(std::move(paths[s].spans));
    digest += paths[s].digest;
    shared_rows.push_back(paths[s].shared_rows);
  }
  for (const Array& array : layout.arrays)
    digest += store_array(file, array, session.chunks.emplace_back());
  return shared_rows;
}

void SessionWriter::choose_codec(const Source& file, const CacheLayout& layout,
                                 std::span<const Token> tokens, SessionInfo& info) {
  info.codec = options_.codec.value_or(Codec::kExact);
  const CodecFit fit =
      session_codec(info.codec)
          .fit({.archive = archive_,
                .runtime = runtime_,
                .options = options_,
                .info = info,
                .layout = layout,
                .read_tokens = [&] { return std::vector(tokens.begin(), tokens.end()); }});
  if (fit == CodecFit::kNeedsProfile) refuse_without_basis(info.name);
  if (fit == CodecFit::kUnfit) info.codec = Codec::kExact;
  info.max_kl = info.is_lossy() ? options_.max_kl : 0;
  info.source = info.is_lossy() ? source_digest(file) : Digest();
}

// Whether it is the session that is being packed, in the same codec.
bool SessionWriter::is_packed_again(const Session& old, const Session& fresh, const Source& file) {
  if (manner_of(old.info) != manner_of(fresh.info)) return false;
  bool same = old.info.digest == fresh.info.digest && old.layout == fresh.layout;
  // The file that it decodes to, or the one that it was made from.
  if (old.info.is_lossy()) return same || old.info.source == fresh.info.source;
  // Digests follow the layout, which another version's importer may have drawn differently.
  if (old.layout != fresh.layout) survives_damage([&] { same = reader_.equals(old, file); });
  return same;
}

void SessionWriter::inherit_origin(Session& session, const Source& file,
                                   std::span<const Token> tokens,
                                   std::span<const uint32_t> shared_rows, const Session* replaced) {
  Origin& origin = session.info.origin;
  // The same bytes in another codec share no rows, so they are compared.
  if (replaced != nullptr && replaced->info.origin > std::max(origin, Origin::kImported) &&
      !lacks_model(runtime_, replaced->info)) {
    survives_damage([&] {
      if (reader_.equals(*replaced, file)) origin = replaced->info.origin;
    });
  }
  if (origin < Origin::kContinued && has_continued_rows(archive_, runtime_, tokens_,
                                                        {.session = session,
                                                         .file = file,
                                                         .tokens = tokens,
                                                         .shared_rows = shared_rows,
                                                         .replaced = replaced}))
    origin = Origin::kContinued;
}

// A next turn may drop the end of the last one, as chat templates do with a model's reasoning. One
// that keeps no more than half of it is taken for another conversation.
Use SessionWriter::use_of_previous_turn(size_t tokens, std::span<const Neighbour> neighbours) {
  Use most;
  for (const Neighbour& other : neighbours) {
    if (!other.is_first_to_part || other.common == tokens || other.rest.size() >= other.common)
      continue;
    if (const Use use = archive_.read_use(other.session.info.name); use.count > most.count)
      most = use;
  }
  return most;
}

PackResult SessionWriter::keep(Session session, SessionInfo info, PackResult result) {
  info.tokens = session.info.tokens;
  info.digest = session.info.digest;
  result.info = merged(session.info, std::move(info), false);
  result.shared_tokens = session.info.tokens.value_or(0);
  result.was_present = true;
  if (std::exchange(session.info, result.info) != result.info) put(session);
  return result;
}

PackResult SessionWriter::pack(const Source& file, CacheLayout layout, SessionInfo info,
                               bool replace, Surprisals surprisals,
                               std::vector<Token> detached_tokens) {
  info.source_bytes = layout.size_bytes;
  check_storable(info);
  archive_.check_session_limit(info);
  // A session whose own record is damaged has no bytes left to protect.
  std::optional<Session> old;
  if (const std::optional<SessionEntry> entry = archive_.find_session(info.name)) {
    survives_damage([&] { old = archive_.read_session(*entry); });
  }
  if (old && !replace && old->info.source_bytes != info.source_bytes)
    refuse_other_bytes(archive_, info.name);
  // The same file, packed again without its tokens, keeps them.
  if (old && old->layout.has_detached_tokens() && !layout.has_tokens) {
    survives_damage([&] {
      if (!reader_.equals(*old, file)) return;
      detached_tokens = reader_.read_tokens(*old);
      layout.sections.insert(layout.sections.begin(), old->layout.sections.front());
      layout.has_tokens = true;
    });
  }
  for (const Extent gap : gaps_of(layout)) {
    if (gap.size_bytes > kLongestInlineGap)
      layout.arrays.push_back({.offset = gap.offset, .size_bytes = gap.size_bytes});
  }
  std::vector<Token> tokens =
      layout.has_detached_tokens() ? std::move(detached_tokens) : gather_tokens(file, layout);
  choose_codec(file, layout, tokens, info);
  if (old && !replace && manner_of(old->info) != manner_of(info)) {
    fail(ErrorKind::kInvalidArgument, Remedy::kReplaceSession,
         "{} already has a session '{}', stored {} and not {}", archive_.path().string(), info.name,
         manner_of(old->info), manner_of(info));
  }

  PackResult result;
  if (!profile_stored_ && options_.profile != nullptr &&
      session_codec(info.codec).uses_profile(options_, layout)) {
    const uint64_t bytes_before = archive_.size_bytes();
    store_profile(archive_, runtime_, *options_.profile);
    result.profile_bytes = archive_.size_bytes() - bytes_before;
    profile_stored_ = true;
  }
  // Coded again, it would lose any finer steps that measuring gave it.
  if (old && !replace && info.is_lossy() && old->info.source == info.source &&
      survives_damage([&] { reader_.verify_quickly(*old); })) {
    return keep(std::move(*old), std::move(info), std::move(result));
  }
  Session session{
      .info = std::move(info), .layout = std::move(layout), .surprisals = std::move(surprisals)};
  const Origin given_origin = session.info.origin;
  std::vector<Neighbour> neighbours;
  std::vector<uint32_t> shared_rows;
  if (session.info.is_tokens_only()) {
    result.shared_tokens =
        reduce_to_tokens(archive_, runtime_, session.info.codec, tokens, session);
    tokens.clear();
  } else {
    if (!tokens.empty()) neighbours = tokens_.neighbours(session.info.identity, tokens);
    // A session that may be packed again is walked in full, which heals it.
    const bool may_take_over = session.info.codec == Codec::kExact &&
                               !(old && old->info.source_bytes == session.info.source_bytes);
    shared_rows = store_content(
        file, session, tokens,
        take_over_paths(archive_, runtime_, reader_,
                        {.file = file, .layout = session.layout, .tokens = tokens},
                        std::span(neighbours).first(may_take_over ? neighbours.size() : 0)));
    if (const size_t first = session.layout.has_tokens ? 1 : 0; first < shared_rows.size())
      result.shared_tokens = shared_rows[first];
  }

  if (old) {
    result.was_present = is_packed_again(*old, session, file);
    if (!result.was_present && !replace) refuse_other_bytes(archive_, session.info.name);
    // A lossy session's own decoded rows do not make it a continuation.
    if (result.was_present && old->info.is_lossy()) session.info.origin = given_origin;
    if (result.was_present) session.info = merged(old->info, std::move(session.info), replace);
    if (result.was_present && old->info.identity.is_same_model(session.info.identity) &&
        old->surprisals.size() >= session.surprisals.size())
      session.surprisals = old->surprisals;
  }
  const bool inherits = inherits_ && !result.was_present && !session.info.is_tokens_only();
  if (inherits) inherit_origin(session, file, tokens, shared_rows, old ? &*old : nullptr);
  const Use use = inherits ? use_of_previous_turn(tokens.size(), neighbours) : Use();
  if (old == session) {
    tokens_.add(session.info, tokens);  // It may have been passed over while it was damaged.
  } else {
    put(session, tokens, neighbours);
  }
  if (use.count != 0 && use.count > archive_.read_use(session.info.name).count)
    archive_.put_use(session.info.name, use);
  result.info = std::move(session.info);
  return result;
}

void SessionWriter::forget_tokens(std::string_view name) {
  const std::optional<SessionEntry> entry = archive_.find_session(name);
  // Entries of a damaged session stay; a search finds that they lead nowhere.
  survives_damage([&] {
    if (!entry) return;
    const Session session = archive_.read_session(*entry);
    tokens_.remove(session.info, reader_.read_indexed_tokens(session));
  });
}

void SessionWriter::put(const Session& session, std::span<const Token> tokens,
                        std::span<const Neighbour> neighbours) {
  // The tokens of a turn that its successor replaces need not be read again.
  const auto replaced = std::ranges::find_if(neighbours, [&](const Neighbour& other) {
    return other.session.info.name == session.info.name;
  });
  if (replaced != neighbours.end()) {
    tokens_.remove(replaced->session.info, replaced->all_tokens(tokens));
  } else {
    forget_tokens(session.info.name);
  }
  archive_.put_session(session);
  tokens_.add(session.info, tokens);
}

void SessionWriter::put(const Session& session) {
  put(session, reader_.read_indexed_tokens(session), {});
}

void SessionWriter::remove(std::string_view name) {
  forget_tokens(name);
  archive_.remove_session(name);
}

}  // namespace kvtrie
