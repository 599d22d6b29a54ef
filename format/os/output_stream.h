#pragma once

#include "format/os/file.h"

namespace kvtrie {

// A destination that takes bytes in order: a pipe, a terminal, a device or a redirected file. Calls
// throw kIo if it fails, and kInterrupted if a signal ends the wait for its reader. The defaults
// suit a stream that has nothing quicker than `write`.
class OutputStream {
 public:
  virtual ~OutputStream() = default;

  virtual void write(ByteView bytes) = 0;
  // Writes `size_bytes` of a file that the caller never changes again, from `offset` on. A pipe
  // then refers to the file's pages, and does not copy them.
  virtual void write_from(const Source& file, uint64_t offset, size_t size_bytes);

  // If the stream is an empty regular file, returns that file to be written at any offset, and
  // otherwise null. Once it is written, `skip_to_end` makes the stream go on behind it.
  virtual std::unique_ptr<File> as_empty_file() { return nullptr; }
  virtual void skip_to_end() {}

  virtual bool is_terminal() const { return false; }
};

OutputStream& standard_output();
OutputStream& standard_error();
// Opens a device or a named pipe. For a pipe, this waits until it has a reader.
std::unique_ptr<OutputStream> open_output_stream(const std::filesystem::path& path);

// A program calls this first. If it was started with a standard stream closed, an archive would
// otherwise be opened in that stream's place, and messages would be written into it.
void reserve_standard_streams();

}  // namespace kvtrie
