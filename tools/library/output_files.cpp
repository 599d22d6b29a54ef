#include "tools/library/output_files.h"

namespace kvtrie {

namespace fs = std::filesystem;

void refuse_existing(const fs::path& path) {
  fail(ErrorKind::kInvalidArgument, Remedy::kOverwriteFile, "{} exists", path.string());
}

void check_output(FileSystem& files, const Archive& archive, const fs::path& path, bool overwrite) {
  const std::optional<FileStatus> status = files.status(path);
  if (status && status->is_same_file(archive.file().status())) {
    fail(ErrorKind::kInvalidArgument, "{} is the archive itself; choose another output",
         path.string());
  }
  check_output(files, path, overwrite);
}

void check_output(FileSystem& files, const fs::path& path, bool overwrite) {
  std::error_code ignored;
  const fs::file_status entry = fs::symlink_status(path, ignored);
  if (fs::exists(entry) && !fs::is_regular_file(entry) && !fs::is_symlink(entry)) {
    fail(ErrorKind::kIo, "cannot write {}: something other than a file has that name",
         path.string());
  }
  if ((files.status(path) || fs::exists(entry)) && !overwrite) refuse_existing(path);
}

}  // namespace kvtrie
