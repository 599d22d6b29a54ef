#pragma once

#include <array>
#include <filesystem>

#include "tools/cli/command.h"

namespace kvtrie {

// Forks of llama.cpp keep part of a slot in files named after it. Each is a session of its own,
// with this label, and goes wherever the slot goes.
constexpr std::array<std::string_view, 3> kSidecarSuffixes{".ckpt", ".checkpoints", ".tokens.json"};
constexpr const char* kSidecarLabel = "sidecar-of";

std::vector<SessionEntry> sidecars_of(Archive& archive, const std::string& name);

// The named sessions, each once, or all if there are no names. Throws if one is missing.
std::vector<SessionEntry> select_sessions(Archive& archive, Operands names, bool with_sidecars);

// The regular files at any depth, in order. It warns of whatever else is there.
std::vector<std::filesystem::path> files_in(const std::filesystem::path& folder, Context& context);

// Throws if writing `path` would destroy the archive, a folder, or a file without `force`.
void check_output(Context& context, const Archive& archive, const std::filesystem::path& path,
                  bool force);
void check_output(Context& context, const std::filesystem::path& path, bool force);
[[noreturn]] void refuse_existing(const std::filesystem::path& path);

// "'a', 'b' and 3 more"
std::string list_names(const std::vector<std::string>& names);

}  // namespace kvtrie
