// The exact codec gives back every byte of a file. Its rows go into the trie as they are, and
// SegmentWriter chooses for each new segment whether it is coded alone, with a profile's predictor,
// or as a near-copy of stored rows.

#include "format/codecs/session_codec.h"

namespace kvtrie {

const SessionCodec& exact_codec() {
  static const SessionCodec codec({.id = Codec::kExact, .name = "exact", .manner = "exactly"});
  return codec;
}

}  // namespace kvtrie
