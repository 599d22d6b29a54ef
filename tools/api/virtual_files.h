#pragma once

#include <atomic>

#include "format/os/file.h"
#include "tools/api/kvtrie.h"

namespace kvtrie {

class PiecesSource final : public Source {
 public:
  explicit PiecesSource(std::span<const std::span<const std::byte>> pieces);
  uint64_t size() const override { return ends_.empty() ? 0 : ends_.back(); }
  void read(uint64_t offset, ByteSpan bytes) const override;

 private:
  std::span<const std::span<const std::byte>> pieces_;
  std::vector<uint64_t> ends_;
};

// An archive that is on no disk, and so has nothing to sync, lock or name.
class VirtualFile : public File {
 public:
  VirtualFile(std::filesystem::path name, uint64_t size_bytes)
      : size_bytes_(size_bytes), name_(std::move(name)) {}

  const std::filesystem::path& path() const override { return name_; }
  FileStatus status() const override { return {.size_bytes = size_bytes_}; }
  void allocate(uint64_t /*size_bytes*/) override {}
  void truncate(uint64_t size_bytes) override { size_bytes_ = size_bytes; }
  bool punch_hole(uint64_t /*offset*/, uint64_t /*size_bytes*/) override { return false; }
  void set_modified(int64_t /*time_ns*/) override {}
  void copy_permissions_of(const std::filesystem::path& /*other*/) override {}
  void start_sync() override {}
  void sync() override {}
  bool lock(bool /*wait*/) override { return true; }
  bool publish(bool /*replace*/) override { return true; }

 protected:
  // Throws, as a file does, if they reach past its end.
  void check_range(uint64_t offset, size_t size) const;

  std::atomic<uint64_t> size_bytes_;

 private:
  std::filesystem::path name_;
};

class RemoteFile final : public VirtualFile {
 public:
  explicit RemoteFile(RangeReader reader)
      : VirtualFile(reader.name, reader.size_bytes), reader_(std::move(reader)) {}
  void read(uint64_t offset, ByteSpan bytes) const override;
  void write(uint64_t offset, ByteView bytes) override;

 private:
  RangeReader reader_;
};

// The first `size_bytes` of a buffer, within which it may grow.
class BufferFile final : public VirtualFile {
 public:
  BufferFile(ByteSpan buffer, uint64_t size_bytes)
      : VirtualFile("a chunk", size_bytes), buffer_(buffer) {}
  void read(uint64_t offset, ByteSpan bytes) const override;
  void write(uint64_t offset, ByteView bytes) override;

 private:
  ByteSpan buffer_;
};

}  // namespace kvtrie
