#pragma once

#include <filesystem>

#include "format/workers.h"
#include "tools/interchange/gguf_model.h"

namespace kvtrie {

struct Fingerprinted {
  GgufModel model;
  Digest fingerprint;
};

// Reads a GGUF model or adapter, in one file or several, and hashes all of its weights
// (spec/interchange.md). The hash of each file is kept in the user's cache folder for as long as
// the file's inode, size and times stay the same.
Fingerprinted fingerprint_gguf(const std::filesystem::path& path, Workers& workers);

}  // namespace kvtrie
