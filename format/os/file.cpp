#include "format/os/file.h"

#include <algorithm>
#include <mutex>
#include <set>

#include "codec/error.h"
#include "format/os/internal.h"
#include "format/os/output_stream.h"

namespace kvtrie {
namespace {

void check_range(uint64_t offset, size_t size, size_t total) {
  if (offset > total || size > total - offset) fail(ErrorKind::kCorrupt, "the data ends too early");
}

}  // namespace

void MemorySource::read(uint64_t offset, ByteSpan bytes) const {
  check_range(offset, bytes.size(), bytes_.size());
  std::ranges::copy(bytes_.subspan(offset, bytes.size()), bytes.begin());
}

void MemorySink::write(uint64_t offset, ByteView bytes) {
  check_range(offset, bytes.size(), bytes_.size());
  std::ranges::copy(bytes, bytes_.subspan(offset).begin());
}

void OutputStream::write_from(const Source& file, uint64_t offset, size_t size_bytes) {
  Bytes bytes(size_bytes);
  file.read(offset, bytes);
  write(bytes);
}

bool is_first_visit(const std::filesystem::path& folder) {
  static std::mutex mutex;
  static std::set<std::filesystem::path> visited;
  std::error_code ignored;
  const std::scoped_lock lock(mutex);
  return visited.insert(std::filesystem::absolute(folder, ignored)).second;
}

void fail_on_file(std::string_view action, const std::filesystem::path& path,
                  std::string_view cause, bool is_disk_full) {
  fail(ErrorKind::kIo, "cannot {} {}: {}{}", action, path.string(), cause,
       is_disk_full ? "; free some space and try again" : "");
}

void fail_for_want_of_locks(const std::filesystem::path& path) {
  fail(ErrorKind::kIo,
       "cannot lock {}: its file system gives no locks, which keep writers apart; mount it with "
       "locks, or write to another",
       path.string());
}

void fail_as_changed(const std::filesystem::path& path) {
  fail(ErrorKind::kIo, "{} changed while it was being read; try again once it is written",
       path.string());
}

}  // namespace kvtrie
