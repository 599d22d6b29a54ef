#pragma once

#include "format/os/memory.h"
#include "format/os/output_stream.h"

namespace kvtrie {

// Collects a file that is written in no particular order, and then sends it to a stream. Its start
// is kept in memory, and what does not fit there goes to a scratch file. A pipe gets both parts
// without their being copied.
class Spool final : public Sink {
 public:
  // Returns how much a spool should keep in memory now.
  static uint64_t default_memory_bytes(uint64_t size_bytes);

  // Throws if a scratch file is needed and cannot be had.
  Spool(uint64_t size_bytes, uint64_t memory_bytes, FileSystem& files);

  void write(uint64_t offset, ByteView bytes) override;
  // Nothing may be written after this. `check_cancelled` is called between pieces, and may throw.
  void send(OutputStream& stream, const std::function<void()>& check_cancelled) const;

 private:
  uint64_t size_bytes_;
  PageBuffer memory_;
  std::unique_ptr<File> overflow_;
};

}  // namespace kvtrie
