#include "format/token_session.h"

#include <algorithm>

#include "codec/model/token_coder.h"
#include "format/prefix_trie.h"

namespace kvtrie {
namespace {

Recipe recipe_of(const Section& section) {
  const std::vector<Plane>& planes = section.planes;
  const auto values = std::ranges::find(planes, PlaneRole::kValue, &Plane::role);
  const Plane& value = values != planes.end() ? *values : planes.front();
  return {.keys = planes.front().shape.type,
          .values = value.shape.type,
          .transposed = value.transposed};
}

TokenObserver observer_for(Workers& workers, const SessionInfo& info) {
  return [&workers, each = info.source_bytes / info.tokens.value_or(1)](size_t count) {
    workers.advance(count * each);
  };
}

}  // namespace

bool can_be_tokens(const SessionInfo& info, const CacheLayout& layout,
                   std::span<const Token> tokens) {
  const auto is_cache = [&](const Section& section) {
    const Recipe recipe = recipe_of(section);
    return section.first_position + section.rows <= tokens.size() &&
           std::min(recipe.keys, recipe.values) >= ElementType::kF32;
  };
  return info.is_llama() && !tokens.empty() && std::ranges::min(tokens) >= 0 &&
         std::ranges::all_of(std::span(layout.sections).subspan(1), is_cache);
}

uint32_t reduce_to_tokens(ArchiveWriter& archive, Workers& workers, Codec codec,
                          std::span<const Token> tokens, Session& session) {
  SessionInfo& info = session.info;
  if (session.layout.sections.size() > 1) session.recipe = recipe_of(session.layout.sections[1]);
  info.codec = codec;
  info.origin = std::min(info.origin, Origin::kImported);
  info.tokens = static_cast<uint32_t>(tokens.size());
  info.digest = tokens_digest(tokens);
  info.max_kl = 0;
  info.source = {};
  session.layout = {.size_bytes = info.source_bytes,
                    .has_tokens = true,
                    .sections = {session.layout.sections.front()}};
  session.spans.assign(1, {});
  session.chunks.clear();
  session.skeleton.clear();
  session.token_code.clear();
  if (codec == Codec::kCodedTokens) {
    PortableModel& model = workers.model_for(info);
    if (static_cast<uint32_t>(std::ranges::max(tokens)) >= model.shape().vocabulary)
      fail(ErrorKind::kModelMismatch, "'{}' has a token that its model has not", info.name);
    session.surprisals.clear();
    session.token_code = encode_tokens(model, tokens, observer_for(workers, info));
    return 0;
  }
  const MemorySource list(bytes_of(tokens));
  const Section section = token_section(0, *info.tokens);
  SectionSource source(list, section);
  SectionPath path;
  insert_exact(archive, workers, source, {.options = {}, .identity = info.identity}, section.rows,
               path);
  session.spans.front() = std::move(path.spans);
  return path.shared_rows;
}

std::vector<Token> read_coded_tokens(Workers& workers, const Session& session) {
  return decode_tokens(workers.model_for(session.info), session.token_code,
                       session.info.tokens.value_or(0), observer_for(workers, session.info));
}

}  // namespace kvtrie
