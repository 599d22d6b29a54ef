#pragma once

// This folder holds every call to the operating system that kvtrie depends on. Its headers have no
// system type, and are implemented in windows/, and in posix/ with linux/ or macos/.
//
//   file.h           files and file systems, as interfaces that tests replace to inject faults;
//   file_names.h     which names a file can have;
//   output_stream.h  standard output and error, pipes and devices;
//   spool.h          turns a file that is written in any order into a stream;
//   child_process.h  finds and runs other programs;
//   this_process.h   the process's own environment;
//   own_limits.h     the memory and time that a helper program allows itself;
//   signals.h        Ctrl-C and its like, for a program's `main`;
//   library.h        loads modules, which module_path.h finds;
//   processors.h     counts the cores that the process may use;
//   resources.h      the memory, threads and descriptors that a server has to share out;
//   socket.h         the calls that the HTTP library leaves to its user.
//
// internal.h, background_sync.h and the headers of the folders below are private to it.
//
// The archive's safety rests on three promises of a File, which each system must keep. A new file
// appears under its name whole or not at all. What `sync` has returned for is on the disk. And the
// lock excludes other writers, stops no reader, and ends with its process.

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>

#include "codec/bytes.h"

namespace kvtrie {

// All I/O goes through these interfaces. Reads and writes are whole or throw, and may be called
// from several threads at once.

class Source {
 public:
  virtual ~Source() = default;
  virtual uint64_t size() const = 0;
  virtual void read(uint64_t offset, ByteSpan bytes) const = 0;
  // Returns the number by which this folder can pass the file to the system, or -1 if it has none.
  virtual int descriptor() const { return -1; }
  // Returns an offset, not below the given one, up to which the bytes are known to be a hole.
  virtual uint64_t skip_hole(uint64_t offset) const { return offset; }
};

class Sink {
 public:
  virtual ~Sink() = default;
  virtual void write(uint64_t offset, ByteView bytes) = 0;
};

// Returns the sink for a file of that size.
using OpenSink = std::function<Sink&(uint64_t size_bytes)>;

// Two equal statuses mean the same file, unchanged.
struct FileStatus {
  uint64_t device = 0;
  uint64_t inode = 0;
  uint64_t size_bytes = 0;
  int64_t modified_ns = 0;
  int64_t changed_ns = 0;

  bool operator==(const FileStatus&) const = default;
  bool is_same_file(const FileStatus& other) const {
    return device == other.device && inode == other.inode;
  }
};

class File : public Source, public Sink {
 public:
  virtual const std::filesystem::path& path() const = 0;
  virtual FileStatus status() const = 0;
  uint64_t size() const final { return status().size_bytes; }

  // Sets the size, and also claims the disk space where the file system can.
  virtual void allocate(uint64_t size_bytes) = 0;
  virtual void truncate(uint64_t size_bytes) = 0;
  // Gives the space of these bytes back, so that they read as zeros, and keeps the file's size.
  // Returns false if the file system cannot.
  virtual bool punch_hole(uint64_t offset, uint64_t size_bytes) = 0;
  virtual void set_modified(int64_t time_ns) = 0;
  virtual void copy_permissions_of(const std::filesystem::path& other) = 0;

  // Hints that what was written will be synced, so that the disk works while the CPU does. If that
  // fails, the next `sync` does.
  virtual void start_sync() = 0;
  virtual void sync() = 0;

  // Takes the writer's lock, which ends with the file object or the process. Returns false if
  // `wait` is not set and another holds it. On NFS and SMB the file must be open for writing.
  virtual bool lock(bool wait) = 0;

  // Gives a file from FileSystem::create its name, in one step. Returns false if that name is taken
  // and `replace` is not set.
  virtual bool publish(bool replace) = 0;
};

enum class Access : uint8_t { kRead, kWrite };

class FileSystem {
 public:
  virtual ~FileSystem() = default;

  // Opens a regular file, and throws for any other kind.
  virtual std::unique_ptr<File> open(const std::filesystem::path& path, Access access) = 0;
  // Creates a private file that has no name, or a temporary one, until it is published as `path`.
  // It vanishes if it never is.
  virtual std::unique_ptr<File> create(const std::filesystem::path& path) = 0;
  // Follows symbolic links, and returns nothing if there is no such file.
  virtual std::optional<FileStatus> status(const std::filesystem::path& path) = 0;
  virtual void remove(const std::filesystem::path& path) = 0;
  // Replaces any file of the new name, in one step.
  virtual void rename(const std::filesystem::path& from, const std::filesystem::path& to) = 0;
  // Makes the name `path` durable.
  virtual void sync_name(const std::filesystem::path& path) = 0;
  virtual uint64_t free_bytes_beside(const std::filesystem::path& path) = 0;
};

FileSystem& local_file_system();
// Returns where to create a file that is never published: in $TMPDIR, or else /var/tmp or %TEMP%.
std::filesystem::path scratch_path();

class MemorySource final : public Source {
 public:
  explicit MemorySource(ByteView bytes) : bytes_(bytes) {}
  uint64_t size() const override { return bytes_.size(); }
  void read(uint64_t offset, ByteSpan bytes) const override;

 private:
  ByteView bytes_;
};

class NullSink final : public Sink {
 public:
  void write(uint64_t /*offset*/, ByteView /*bytes*/) override {}
};

class MemorySink final : public Sink {
 public:
  explicit MemorySink(ByteSpan bytes) : bytes_(bytes) {}
  void write(uint64_t offset, ByteView bytes) override;

 private:
  ByteSpan bytes_;
};

}  // namespace kvtrie
