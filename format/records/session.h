#pragma once

// records/ says what an archive's records hold, with each one's encoding beside its decoding. The
// layers above share these types, and container/ decides where the records lie.
//
// A **session** is one saved file, with a name. Its record holds no rows, but tells how to put the
// file together again:
//
//   the layout    says which bytes of the file are rows, tables and arrays (cache_layout.h);
//   the spans     give each **section**, a set of planes with the same positions, as paths through
//                 the trie of segments (segment.h);
//   the chunks    give each array, such as a recurrent state, as blocks (chunk.h);
//   the skeleton  holds all the other bytes (skeleton.h).
//
// profile.h has the record of a model's trained predictors, and model_identity.h tells models
// apart. content_hash.h defines the ids of blocks, and the digest that an unpacked session must
// have.
//
// Payloads are untrusted. They are parsed through ByteReader, within the bounds of limits.h, and a
// malformed one throws. Their bytes are fixed by spec/format.md, and keep their meaning for ever.

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "format/records/cache_layout.h"
#include "format/records/chunk.h"
#include "format/records/codec_traits.h"
#include "format/records/model_identity.h"
#include "format/records/segment.h"

namespace kvtrie {

// The origin says how far a session's rows can be trusted to be those of its tokens, most trusted
// first.
enum class Origin : uint8_t {
  kComputed,   // by an engine that kvtrie ran
  kImported,   // from a file
  kContinued,  // from the decoded rows of a lossy session
  kShifted,    // from a file whose cells are out of order, as after a context shift
};

inline constexpr std::array kOriginNames{"computed", "imported", "continued", "shifted"};

// A quality is a named setting of the lossy codec: a mean KL divergence, in nats.
struct Quality {
  const char* name;
  float kl;
};
constexpr std::array<Quality, 3> kQualities{{{"high", 0.002F}, {"medium", 0.01F}, {"low", 0.05F}}};

// This is all that a listing shows (spec, "Sessions").
struct SessionInfo {
  std::string name;
  std::string format;  // the importer's name for it, or "opaque"
  Codec codec = Codec::kExact;
  bool cut_short = false;  // opaque because it is a cache that ends too early
  Origin origin = Origin::kImported;
  uint64_t source_bytes = 0;
  std::optional<uint32_t> tokens;
  int64_t modified_ns = 0;
  int64_t stored_s = 0;
  Digest digest;
  float max_kl = 0;  // if it is lossy: the mean KL divergence that was asked for, in nats
  Digest source;     // if it is lossy: source_digest of the file that was packed
  ModelIdentity identity;
  std::map<std::string, std::string> labels;

  bool is_lossy() const { return traits(codec).is_lossy; }
  bool is_tokens_only() const { return !traits(codec).keeps_rows; }
  bool has_tokens_in_trie() const { return traits(codec).has_tokens_in_trie; }
  bool decodes_with_model() const { return traits(codec).decodes_with_model; }
  bool has_lossy_past() const { return is_lossy() || origin == Origin::kContinued; }
  bool operator==(const SessionInfo&) const = default;
};

// Returns how many of the session's first `wanted` tokens are worth restoring. The model reads a
// context's last rows the most closely, and only a lossy session's own last rows are refined. So of
// a shorter prefix, some are better computed again.
uint32_t usable_tokens(const SessionInfo& info, uint32_t wanted);

// A span is the `rows` rows of the trie that lead up to `end`.
struct Span {
  TriePlace end;
  uint32_t rows = 0;

  bool operator==(const Span&) const = default;
};

// A recipe is what an engine must know, beside the tokens and the identity, to compute a cache
// again.
struct Recipe {
  ElementType keys = ElementType::kF16;
  ElementType values = ElementType::kF16;
  bool transposed = false;  // whether V was transposed

  bool operator==(const Recipe&) const = default;
};

// Returns the recipe of a cache whose K and V are in this section.
Recipe recipe_of(const Section& section);

// A token's surprisal is -log2 of its probability after those before it. The first has none.
using Surprisals = std::vector<uint8_t>;
constexpr double kSurprisalsInBit = 8;

// Returns the sum of the surprisals of the first `tokens` in bits, if they are known. The paper
// calls that d.
std::optional<double> prefix_bits(const Surprisals& surprisals, size_t tokens);

struct Session {
  SessionInfo info;
  CacheLayout layout;
  std::vector<std::vector<Span>> spans;    // for each section
  std::vector<std::vector<Chunk>> chunks;  // for each array
  Bytes skeleton;
  Surprisals surprisals;  // of as many of the first tokens as were measured
  // These serve a session that has only tokens, whose layout has only their list. If they are coded
  // in `token_code`, that list has no spans.
  Recipe recipe;
  Bytes token_code;

  bool operator==(const Session&) const = default;
};

// This records how often and how lately a session was resumed; eviction weighs it.
struct Use {
  uint64_t count = 0;
  int64_t last_s = 0;
};

// Returns the time since the Unix epoch, as sessions record it.
int64_t now_ns();
inline int64_t now_s() { return now_ns() / 1'000'000'000; }

inline Digest session_key(std::string_view name) { return digest_of(bytes_of(name)); }

// Throws, saying why, unless the name, labels and identity can be stored.
void check_storable(const SessionInfo& info);

// Returns whether the name, as a path, stays inside the folder that it is joined to.
bool is_safe_name(std::string_view name);
// Throws unless a new session may have this name.
void check_new_name(std::string_view name);

Bytes encode_session(const Session& session);
Session decode_session(ByteView payload);
SessionInfo decode_session_info(ByteView payload);

Bytes encode_use(Use use);
Use decode_use(ByteView payload);

}  // namespace kvtrie
