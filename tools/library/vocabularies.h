// An archive keeps the vocabulary of each model whose files were at hand when a session was stored.
#pragma once

#include "format/container/notes.h"
#include "tools/formats/text/vocabulary.h"
#include "tools/library/model_spec.h"

namespace kvtrie {

// These belong in a transaction. The first stores the model's vocabulary unless a good copy is
// there, and the second copies those that the sessions need and `to` lacks.
void store_vocabulary(ArchiveWriter& archive, const ModelSpec& model);
void copy_vocabularies(Archive& from, std::span<const SessionEntry> sessions, ArchiveWriter& to);

// Loads vocabularies as they are asked for.
class Vocabularies {
 public:
  // The sessions of the `given` model, and those with none recorded, are read with its vocabulary.
  explicit Vocabularies(Archive& archive, const ModelSpec* given = nullptr)
      : archive_(archive), given_(given) {}

  // Returns null if the model's vocabulary is not to be had.
  const Vocabulary* of(const ModelIdentity& model);

 private:
  Archive& archive_;
  const ModelSpec* given_;
  std::map<Digest, std::optional<Vocabulary>> loaded_;
};

}  // namespace kvtrie
