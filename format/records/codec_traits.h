#pragma once

#include <cstdint>
#include <string_view>

#include "format/records/limits.h"

namespace kvtrie {

// These are the ids of the codecs, as sessions store them (spec, "Sessions"). Their order means
// nothing: what a codec does is told by its traits.
enum class Codec : uint8_t {
  kExact,
  kLossy,
  kModel,
  kTokens,
  kCodedTokens,  // The tokens are coded under the model's probabilities.
};

// The traits are what all code may know of a codec. Each codec defines its own, in its folder of
// format/codecs.
struct CodecTraits {
  Codec id = Codec::kExact;
  // Users choose a codec by its name. Of two that have one name, the one with `only_level` is
  // taken at that level.
  std::string_view name;
  int only_level = 0;
  int default_level = kDefaultLevel;
  // This completes "the session is stored ...".
  std::string_view manner;
  // This tells users which caches the codec takes.
  std::string_view what_fits;

  bool keeps_rows = true;  // Without rows, a session has only its tokens.
  bool is_lossy = false;
  bool needs_tokens = false;
  bool has_tokens_in_trie = true;
  bool decodes_with_model = false;

  bool keeps_exact_rows() const { return keeps_rows && !is_lossy; }
};

// The registry in format/codecs defines these two. The first returns null, and the second throws,
// if this release has no codec with that id.
const CodecTraits* find_traits(Codec codec);
const CodecTraits& traits(Codec codec);

}  // namespace kvtrie
