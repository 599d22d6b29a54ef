#pragma once

#include "format/codecs/session_codec.h"
#include "tools/cli/command.h"

namespace kvtrie {

// The flags that say how rows are coded.
class CodingFlags {
 public:
  void declare(Options& options);
  // Works as --codec lossy does. It comes before `load`.
  void choose_lossy() { settings_.codec = traits(Codec::kLossy).name; }
  // Checks the flags, and reads the profile if one is given.
  const CodingSpec& load(Context& context, const ModelSpec& model);
  const CodingSpec& spec() const { return spec_; }
  // This is known before `load`.
  const CodecTraits& codec() const;

 private:
  CodingSettings settings_;
  CodingSpec spec_;
};

}  // namespace kvtrie
