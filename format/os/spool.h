#pragma once

#include "format/os/output_stream.h"

namespace kvtrie {

// Collects a file that is written in no particular order, and then sends it to a stream. A small
// one is kept in memory. A large one is kept in a nameless scratch file, so in the system's cache
// as far as there is room. Either way a pipe gets its pages without their being copied.
class Spool final : public Sink {
 public:
  // Throws if a scratch file is needed and cannot be had.
  Spool(uint64_t size_bytes, FileSystem& files);

  void write(uint64_t offset, ByteView bytes) override;
  // Nothing may be written after this. `check_cancelled` is called between pieces, and may throw.
  void send(OutputStream& stream, const std::function<void()>& check_cancelled) const;

 private:
  std::unique_ptr<File> file_;
  Bytes buffer_;  // This stands in for a file in memory if the system refuses one.
};

}  // namespace kvtrie
