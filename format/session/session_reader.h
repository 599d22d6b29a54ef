#pragma once

#include <unordered_map>

#include "format/codecs/session_codec.h"
#include "format/container/archive.h"
#include "format/records/content_hash.h"
#include "format/session/token_cache.h"

namespace kvtrie {

// Returns the terms of the session's digest that its arrays give. They follow from its record.
Digest chunk_terms(const Session& session);
// Throws unless the terms add up to the digest that was taken when the session was packed.
void require_digest(const Session& session, Digest terms);

// Decodes sessions, or parts of them. Every block is checked against its id on the way. A sink is
// written in no particular order, and holds rubbish if the call throws. What needs a model throws
// unless the runtime has it.
class SessionReader {
 public:
  SessionReader(Archive& archive, Runtime& runtime) : archive_(archive), runtime_(runtime) {}

  // Writes the whole file, and checks it against the digest that was taken when it was packed. A
  // session that has only tokens has no file.
  void unpack(const Session& session, Sink& file);
  // Checks the same with no output. For many sessions, find_damaged in verify.h is far quicker.
  void verify(const Session& session);
  // Checks only the checksums, of the arrays and of the rows before `end_position`.
  void verify_quickly(const Session& session, uint32_t end_position = UINT32_MAX);
  // Whether `file` has the session's very bytes, or those that a sound lossy one was made from, or
  // the tokens of one that has only those.
  bool equals(const Session& session, const Source& file);

  std::vector<Token> read_tokens(const Session& session);
  // Returns the tokens by which a search finds the session: none, unless it has rows to restore.
  std::vector<Token> read_indexed_tokens(const Session& session);
  // This serves callers that read the tokens of many sessions, or only the last of them.
  TokenCache& token_cache() { return token_cache_; }
  // Writes everything but the arrays and the rows of K and V.
  void read_skeleton(const Session& session, Sink& file);
  // Fills `target`, which has the section's plane shapes, with the rows from `first_row` on. A
  // plane whose rows have no bytes there is not wanted, and blocks that only it needs are not read.
  void read_rows(const Session& session, size_t section, uint32_t first_row, const Section& target,
                 Sink& file);
  void read_array(const Session& session, size_t array, uint64_t offset, Sink& file);
  // Decodes the rows from `begin` up to `end`, and returns their terms of the session's digest.
  Digest rows_digest(const Session& session, size_t section, uint32_t begin, uint32_t end);

 private:
  // With no sink, these use and fill the record of verified blocks.
  Digest decode_rows(const Session& session, size_t section, uint32_t first_row,
                     const Section& target, Sink* file);
  void decode_array(const Session& session, size_t array, uint64_t offset, Sink* file);
  Digest decode_skeleton(const Session& session, Sink* file);
  void decode(const Session& session, Sink* file);
  // Returns null unless the session's codec must decode the section in order.
  PathDecoder* path_decoder(const Session& session, size_t section);
  RowSums verified_sums(const BandShape& band, const std::function<RowSums()>& decode);

  Archive& archive_;
  Runtime& runtime_;
  TokenCache token_cache_{archive_, runtime_};
  std::map<Codec, std::unique_ptr<PathDecoder>> path_decoders_;
  std::mutex mutex_;
  std::unordered_map<Digest, RowSums, DigestHash> verified_;
  size_t verified_rows_ = 0;
};

}  // namespace kvtrie
