#include "format/session/tokens_only.h"

#include <algorithm>

#include "format/codecs/session_codec.h"

namespace kvtrie {

uint32_t reduce_to_tokens(ArchiveWriter& archive, Runtime& runtime, Codec codec,
                          std::span<const Token> tokens, Session& session) {
  SessionInfo& info = session.info;
  if (session.layout.sections.size() > 1) session.recipe = recipe_of(session.layout.sections[1]);
  info.codec = codec;
  // The doubtful rows are gone, and the tokens are what they seem.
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
  if (!info.has_tokens_in_trie()) {
    session.surprisals.clear();
    session.token_code = session_codec(codec).encode_tokens(runtime, info, tokens);
    return 0;
  }
  const MemorySource list(bytes_of(tokens));
  const Section section = token_section(0, *info.tokens);
  SectionSource source(list, section);
  SectionPath path;
  insert_exact(archive, runtime, source, {.options = {}, .identity = info.identity}, section.rows,
               path);
  session.spans.front() = std::move(path.spans);
  return path.shared_rows;
}

}  // namespace kvtrie
