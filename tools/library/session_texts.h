#pragma once

#include "format/session/token_cache.h"
#include "tools/library/serving_record.h"
#include "tools/library/transcript.h"
#include "tools/library/vocabularies.h"

namespace kvtrie {

// Reads the text of sessions. That is quickest where each begins as the one before it does.
class SessionTexts {
 public:
  // `reader` is a model whose vocabulary is used if the archive lacks it.
  SessionTexts(Archive& archive, Runtime& runtime, const ModelSpec* reader = nullptr)
      : archive_(archive), cache_(archive, runtime), vocabularies_(archive, reader) {}

  // Returns the text of at most `count` tokens, from `first` on. Returns nothing if there is no
  // such session, or it has no tokens or no vocabulary. The result must not outlive this object.
  std::optional<Transcript> read(const std::string& name, size_t first = 0,
                                 size_t count = SIZE_MAX);

  // Returns the stored text around the place of the miss, which is marked, or else nothing.
  std::string quote(const Miss& miss);

 private:
  Archive& archive_;
  TokenCache cache_;
  Vocabularies vocabularies_;
};

}  // namespace kvtrie
