#pragma once

#include <string_view>

#include "codec/byte_reader.h"
#include "format/os/file.h"

namespace kvtrie {

// This works as a ByteReader does, on a file too large for memory: it reads the fields, and skips
// the data.
class SourceCursor {
 public:
  explicit SourceCursor(const Source& file) : file_(file), end_(file.size()) {}

  uint64_t offset() const { return offset_; }
  uint64_t end() const { return end_; }
  uint64_t remaining() const { return end_ - offset_; }
  void seek(uint64_t offset) { offset_ = offset; }
  // Makes the file seem to stop here.
  void set_end(uint64_t end) { end_ = end; }

  // Returns the next `size` bytes, which are valid until the next read.
  ByteView bytes(size_t size);
  uint32_t u32() { return load<uint32_t>(bytes(4).data()); }
  int32_t i32() { return load<int32_t>(bytes(4).data()); }
  uint64_t u64() { return load<uint64_t>(bytes(8).data()); }
  void skip(uint64_t count, uint64_t unit_bytes = 1);

  // Throws unless `holds`.
  static void expect(bool holds, std::string_view otherwise) {
    if (!holds) throw Error(ErrorKind::kCorrupt, std::string(otherwise));
  }

  // Returns whether anything was asked for that lies past the end.
  bool ran_out() const { return ran_out_; }
  void set_ran_out(bool ran_out) { ran_out_ = ran_out; }

 private:
  const Source& file_;
  uint64_t end_;
  uint64_t offset_ = 0;
  bool ran_out_ = false;
  Bytes window_;
  uint64_t window_offset_ = 0;
};

}  // namespace kvtrie
