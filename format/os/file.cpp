#include "format/os/file.h"

#include <algorithm>

#include "codec/error.h"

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

}  // namespace kvtrie
