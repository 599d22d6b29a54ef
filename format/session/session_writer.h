#pragma once

#include "format/session/session_reader.h"
#include "format/session/token_index.h"
#include "format/trie/prefix_trie.h"

namespace kvtrie {

struct PackResult {
  SessionInfo info;
  uint32_t shared_tokens = 0;         // whose rows were in the archive already
  bool was_present = false;           // under this name, with these bytes
  uint64_t profile_bytes = 0;         // that were added for a profile that came with it
  std::optional<double> measured_kl;  // for whoever has a model to fill in
};

// Adds, changes and removes sessions. It lives inside one ArchiveWriter::transact.
class SessionWriter {
 public:
  SessionWriter(ArchiveWriter& archive, Runtime& runtime, CodingOptions options = {})
      : archive_(archive),
        runtime_(runtime),
        options_(options),
        reader_(archive, runtime),
        tokens_(archive, reader_) {}

  // Stores `file` under info.name; its size, token count and digest are filled in here. If the
  // session is there already, this heals it and merges in the labels and the identity. Other bytes
  // under that name need `replace`. A file that the codec cannot take is stored exactly.
  PackResult pack(const Source& file, CacheLayout layout, SessionInfo info, bool replace,
                  Surprisals surprisals = {}, std::vector<Token> detached_tokens = {});

  // For the sessions that are packed from now on; see CodingOptions.
  void set_aim(float aim) { options_.aim = aim; }

  // Stores a session whose rows and chunks are in the archive, in place of any of that name.
  void put(const Session& session);
  void remove(std::string_view name);

 private:
  void put(const Session& session, std::span<const Token> tokens);
  void choose_codec(const Source& file, const CacheLayout& layout, std::span<const Token> tokens,
                    SessionInfo& info);
  bool is_packed_again(const Session& old, const Session& fresh, const Source& file);
  // The session as it is, with what `info` adds to what is known of it.
  PackResult keep(Session session, SessionInfo info, PackResult result);
  void forget_tokens(std::string_view name);
  Digest store_array(const Source& file, const Array& array, std::vector<Chunk>& chunks);
  uint32_t store_content(const Source& file, Session& session, std::span<const Token> tokens);
  SectionPath store_section(const Source& file, Session& session, size_t section,
                            std::span<const Token> tokens, uint32_t known_tokens);
  std::vector<Piece> near_pieces(const Session& session, size_t section,
                                 std::span<const Token> tokens);

  ArchiveWriter& archive_;
  Runtime& runtime_;
  CodingOptions options_;
  bool profile_stored_ = false;
  SessionReader reader_;
  TokenIndex tokens_;
};

}  // namespace kvtrie
