#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "format/records/cache_layout.h"

namespace kvtrie {

// Reads tokens from JSON, a .npy array of integers, or numbers as text. Throws, naming the file and
// the cause.
std::vector<Token> read_token_list(const std::filesystem::path& path);

struct ManifestEntry {
  size_t line = 0;
  std::string file;
  std::optional<std::string> name;
  std::optional<std::vector<Token>> tokens;
  std::map<std::string, std::string> labels;
};

// Reads a manifest, which has one object on each line: {"file": ..., "name": ..., "tokens": a list
// or a file, "meta": {...}}.
std::vector<ManifestEntry> read_manifest(const std::filesystem::path& path);

}  // namespace kvtrie
