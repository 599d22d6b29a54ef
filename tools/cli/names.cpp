#include "tools/cli/names.h"

#include <algorithm>
#include <ranges>
#include <set>

namespace kvtrie {

namespace fs = std::filesystem;

std::vector<SessionEntry> sidecars_of(Archive& archive, const std::string& name) {
  std::vector<SessionEntry> sidecars;
  for (const std::string_view suffix : kSidecarSuffixes) {
    std::optional<SessionEntry> entry = archive.find_session(name + std::string(suffix));
    // One that is too damaged to say what it is counts, so that its loss is reported.
    bool belongs = entry.has_value();
    if (entry)
      survives_damage([&] { belongs = archive.read_info(*entry).labels.contains(kSidecarLabel); });
    if (entry && belongs) sidecars.push_back(std::move(*entry));
  }
  return sidecars;
}

std::vector<SessionEntry> select_sessions(Archive& archive, Operands names, bool with_sidecars) {
  if (names.empty()) return archive.sessions();
  std::vector<SessionEntry> entries;
  std::set<std::string> seen;
  const auto add = [&](const SessionEntry& entry) {
    if (seen.insert(entry.name).second) entries.push_back(entry);
  };
  for (const std::string& name : names) {
    add(archive.require_session(name));
    if (with_sidecars) std::ranges::for_each(sidecars_of(archive, name), add);
  }
  return entries;
}

std::vector<fs::path> files_in(const fs::path& folder, Context& context) try {
  std::vector<fs::path> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    std::error_code ignored;
    if (entry.is_regular_file(ignored)) {
      files.push_back(entry.path());
    } else if (entry.is_symlink(ignored) || !entry.is_directory(ignored)) {
      context.warn(
          fmt::format("{} is not a regular file, so it is left out", entry.path().string()));
    }
  }
  std::ranges::sort(files);
  return files;
} catch (const fs::filesystem_error& error) {
  fail(ErrorKind::kIo, "cannot list all of {}: {}", folder.string(), error.code().message());
}

void refuse_existing(const fs::path& path) {
  fail(ErrorKind::kInvalidArgument, "{} exists; --force overwrites it", path.string());
}

void check_output(Context& context, const Archive& archive, const fs::path& path, bool force) {
  const std::optional<FileStatus> status = context.files().status(path);
  if (status && status->is_same_file(archive.file().status())) {
    fail(ErrorKind::kInvalidArgument, "{} is the archive itself; choose another output",
         path.string());
  }
  check_output(context, path, force);
}

void check_output(Context& context, const fs::path& path, bool force) {
  std::error_code ignored;
  const fs::file_status entry = fs::symlink_status(path, ignored);
  if (fs::exists(entry) && !fs::is_regular_file(entry) && !fs::is_symlink(entry)) {
    fail(ErrorKind::kIo, "cannot write {}: something other than a file has that name",
         path.string());
  }
  if ((context.files().status(path) || fs::exists(entry)) && !force) refuse_existing(path);
}

std::string list_names(const std::vector<std::string>& names) {
  constexpr size_t kMostListed = 5;
  std::string text;
  for (size_t i = 0; i < std::min(names.size(), kMostListed); ++i)
    text += fmt::format("{}'{}'", i == 0 ? "" : ", ", names[i]);
  return names.size() > kMostListed
             ? fmt::format("{} and {} more", text, names.size() - kMostListed)
             : text;
}

}  // namespace kvtrie
