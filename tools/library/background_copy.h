#pragma once

#include "tools/library/repository.h"

namespace kvtrie {

// A background copy frees space where holes cannot. It copies the live records, as they are, to a
// file beside the archive, and puts that in the archive's place. It works in steps, between which
// the archive may change, and takes the writer's lock only for the last. Records are named by their
// content, so a later copy goes on from whatever an earlier one committed.
class BackgroundCopy {
 public:
  // Opens the file, or creates it. Throws if another process is working on it.
  explicit BackgroundCopy(Repository& repository);

  // Returns the size of the file that an unfinished copy has left, if there is one.
  static std::optional<uint64_t> leftover_bytes(const Repository& repository);
  static void discard(const Repository& repository);

  // Copies some records, and more until `should_pause` is true. Returns true once the copy has
  // replaced the archive. Throws if the file would grow past `limit_bytes`.
  bool advance(uint64_t limit_bytes, const std::function<bool()>& should_pause);

  const ArchiveWriter& file() const { return *copy_; }

 private:
  // Returns false if it paused before the last.
  bool copy_records(Archive& from, const std::function<bool()>& should_pause);
  void copy_sessions(Archive& from);

  Repository& repository_;
  std::unique_ptr<ArchiveWriter> copy_;
  // These blocks are known to be sound in the copy.
  LiveRecords::Ids checked_;
};

}  // namespace kvtrie
