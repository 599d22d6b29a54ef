#pragma once

#include <array>

#include "format/container/archive.h"

namespace kvtrie {

using Names = std::span<const std::string>;

// Forks of llama.cpp keep part of a slot in files named after it. Each such sidecar is a session of
// its own, with this label, and goes wherever its slot goes.
constexpr std::array<std::string_view, 3> kSidecarSuffixes{".ckpt", ".checkpoints", ".tokens.json"};
constexpr const char* kSidecarLabel = "sidecar-of";

std::vector<SessionEntry> sidecars_of(Archive& archive, const std::string& name);

// Returns the named sessions, each once, or all if there are no names. Throws if one is missing.
std::vector<SessionEntry> select_sessions(Archive& archive, Names names, bool with_sidecars);

}  // namespace kvtrie
