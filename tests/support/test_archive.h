#pragma once

#include <set>

#include "format/session/session_writer.h"
#include "tests/support/memory_files.h"

namespace kvtrie::test {

// An archive in memory, opened afresh for each operation as a command would.
struct TestArchive {
  static constexpr const char* kPath = "/memory/archive";

  MemoryFiles files;
  size_t threads = 1;
  CodingOptions options{};
  // If not 0, the seed of a made-up model that is at hand, and that new sessions are recorded with.
  uint64_t model = 0;
  const Kernels* kernels = &default_kernels();

  Runtime make_runtime() const;
  void change(const std::function<void(ArchiveWriter&, SessionWriter&)>& change);
  // Replaces any session of that name. Returns the bytes added.
  uint64_t pack(const std::string& name, ByteView file, PackResult* result = nullptr);
  void remove(const std::string& name);
  void compact(const CodingOptions* recoding = nullptr);
  void free_in_place();
  // Does a whole BackgroundCopy.
  void copy_live_records();

  Bytes unpack(const std::string& name);
  // Empty if it is damaged or missing.
  std::optional<Bytes> try_unpack(const std::string& name);
  std::set<std::string> damaged();
  std::vector<RecordHeader> records();
  const Bytes& bytes() const { return files.get(kPath); }
  void flip_bit(uint64_t offset, int bit = 0);
};

}  // namespace kvtrie::test
