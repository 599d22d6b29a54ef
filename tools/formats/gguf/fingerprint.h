#pragma once

#include <filesystem>

#include "format/runtime/runtime.h"
#include "tools/formats/gguf/gguf_model.h"

namespace kvtrie {

struct Fingerprinted {
  GgufModel model;
  Digest fingerprint;

  // Returns the model's identity, with no settings.
  ModelIdentity identity(const std::filesystem::path& path) const;
};

// Reads a GGUF model or adapter, in one file or several, or a Hugging Face folder, and hashes all
// of its weights (spec/interchange.md). The hash of each file is kept in the user's cache folder
// for as long as the file's inode, size and times stay the same.
Fingerprinted fingerprint_model(const std::filesystem::path& path, Runtime& runtime);

}  // namespace kvtrie
