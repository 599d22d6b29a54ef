#include "format/recoding.h"

#include <algorithm>

#include "format/session_writer.h"
#include "format/token_session.h"
#include "format/verify.h"

namespace kvtrie {
namespace {

std::vector<Piece> modelled_pieces(Archive& archive, const Session& session) {
  if (session.info.codec != Codec::kModel || session.spans.size() <= kModelledSection) return {};
  std::vector<Piece> pieces = pieces_of(archive, session.spans[kModelledSection]);
  std::erase_if(pieces, [](const Piece& piece) { return !piece.segment->coding.is_modelled(); });
  return pieces;
}

// The archive's own choice for the session, which the new archive may not have yet.
Digest stored_profile(Archive& archive, const Repacking& one) {
  const ModelIdentity& identity = one.session.info.identity;
  for (const Section& section : one.session.layout.sections) {
    const auto lossy = choose_lossy(archive, one.options, identity, section);
    const Coding coding =
        lossy ? lossy->codings.front() : choose_coding(archive, one.options, identity, section);
    if (coding.profile) return coding.profile;
  }
  return {};
}

}  // namespace

Conversion conversion_of(Archive& archive, Workers& workers, const Recoding& recoding,
                         const Session& session) {
  const SessionInfo& info = session.info;
  const Codec codec = recoding.options.codec.value_or(info.codec);
  const bool to_tokens = codec >= Codec::kTokens;
  if ((recoding.only && !recoding.only->contains(info.name)) || session.layout.sections.empty())
    return Conversion::kNone;
  if (!to_tokens && (info.is_lossy() || info.is_tokens_only())) return Conversion::kRowsAreGone;
  // The `model` codec has levels, so it is packed again if it is named.
  if (codec == info.codec && recoding.options.codec != Codec::kModel) return Conversion::kNone;
  const bool runs_model =
      codec == Codec::kModel || codec == Codec::kCodedTokens ||
      (to_tokens ? info.codec == Codec::kCodedTokens : info.decodes_with_model());
  if (runs_model && !workers.has_model(info.identity)) return Conversion::kNoModel;
  if (codec == Codec::kExact || info.is_tokens_only()) return Conversion::kWanted;
  if (codec == Codec::kLossy) {
    if (!can_be_lossy(session.layout)) return Conversion::kUnfit;
    return has_lossy_choice(archive, recoding.options, info.identity, session.layout)
               ? Conversion::kWanted
               : Conversion::kNoBasis;
  }
  const std::vector<Token> tokens = SessionReader(archive, workers).read_tokens(session);
  const bool fits = to_tokens
                        ? can_be_tokens(info, session.layout, tokens)
                        : can_be_modelled(workers.model_for(info).shape(), session.layout, tokens);
  return fits ? Conversion::kWanted : Conversion::kUnfit;
}

std::vector<Session> sessions_with_strangers(Archive& archive,
                                             std::span<const SessionEntry> sessions) {
  std::vector<Session> modelled;
  std::set<Digest> whole;
  for (const SessionEntry& entry : sessions) {
    if (archive.read_info(entry).codec != Codec::kModel) continue;
    for (const Piece& piece :
         modelled_pieces(archive, modelled.emplace_back(archive.read_session(entry)))) {
      if (piece.count == piece.segment->rows) whole.insert(piece.id);
    }
  }
  std::erase_if(modelled, [&](const Session& session) {
    return std::ranges::all_of(modelled_pieces(archive, session),
                               [&](const Piece& piece) { return whole.contains(piece.id); });
  });
  return modelled;
}

std::vector<Repacking> plan_repacking(Archive& archive, Workers& workers,
                                      std::span<const SessionEntry> sessions,
                                      const Recoding* recoding) {
  std::vector<Repacking> plan;
  std::vector<SessionEntry> others;
  for (const SessionEntry& entry : sessions) {
    Session session = recoding != nullptr ? archive.read_session(entry) : Session();
    if (recoding != nullptr &&
        conversion_of(archive, workers, *recoding, session) == Conversion::kWanted) {
      plan.push_back({.session = std::move(session), .options = recoding->options});
    } else {
      others.push_back(entry);
    }
  }
  for (Session& session : sessions_with_strangers(archive, others)) {
    if (lacks_model(workers, session.info)) continue;
    const int level =
        level_for_layers(workers.model_for(session.info).shape().layers,
                         modelled_pieces(archive, session).back().segment->coding.run.layers);
    plan.push_back(
        {.session = std::move(session), .options = {.codec = Codec::kModel, .level = level}});
  }
  std::ranges::stable_sort(plan, std::greater(),
                           [](const Repacking& one) { return one.session.info.source_bytes; });
  return plan;
}

// Through a file with no name, as if it were unpacked and packed again.
void repack(Archive& from, std::span<const Repacking> plan, ArchiveWriter& to, Workers& workers) {
  SessionReader reader(from, workers);
  std::optional<ProfileFile> stored;
  for (const Repacking& one : plan) {
    Session session = one.session;
    CodingOptions options = one.options;
    if (options.codec >= Codec::kTokens) {
      session.surprisals.clear();  // they would be a third of its size, and are not shared
      reduce_to_tokens(to, workers, *options.codec, reader.read_tokens(session), session);
      SessionWriter(to, workers).put(session);
    } else {
      if (const Digest id = options.profile == nullptr ? stored_profile(from, one) : Digest()) {
        if (!stored || stored->id() != id) stored = load_profile(from, id);
        options.profile = &*stored;
      }
      const std::unique_ptr<File> file = to.file_system().create(to.path());
      file->allocate(session.info.source_bytes);
      reader.unpack(session, *file);
      SessionWriter(to, workers, options)
          .pack(*file, session.layout, session.info, false, session.surprisals,
                reader.read_tokens(session));
    }
    if (const Use use = from.read_use(session.info.name); use.count != 0)
      to.put_use(session.info.name, use);
  }
}

}  // namespace kvtrie
