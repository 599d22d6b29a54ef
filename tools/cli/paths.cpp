#include "tools/cli/paths.h"

#include <algorithm>

namespace kvtrie {

namespace fs = std::filesystem;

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

}  // namespace kvtrie
