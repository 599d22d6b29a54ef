#pragma once

#include <functional>
#include <unordered_set>

#include "format/container/archive.h"

namespace kvtrie {

// This is an archive that can be changed. It holds the writer's lock for as long as it lives, and
// its reading functions see its own uncommitted changes.
class ArchiveWriter final : public Archive {
 public:
  struct Options {
    bool create = true;
    // This is called before waiting for another writer. It may throw instead.
    std::function<void()> on_wait;
  };

  // Opens the archive for writing. One that this call creates is removed again if nothing is ever
  // committed to it.
  static std::unique_ptr<ArchiveWriter> open(const std::filesystem::path& path,
                                             const Options& options,
                                             FileSystem& system = local_file_system());
  // These make an empty archive that has no name until `publish`.
  static std::unique_ptr<ArchiveWriter> draft(const std::filesystem::path& path,
                                              FileSystem& system = local_file_system());
  static std::unique_ptr<ArchiveWriter> draft(std::unique_ptr<File> empty,
                                              FileSystem& system = local_file_system());
  ~ArchiveWriter() override;
  ArchiveWriter(const ArchiveWriter&) = delete;
  ArchiveWriter& operator=(const ArchiveWriter&) = delete;

  // Runs `change` and commits what it appended, or throws and leaves the archive as it was. If
  // the index proves damaged it is rebuilt, and `change` runs a second time. Returns the bytes
  // added, among which is the header of an archive that this writer created.
  uint64_t transact(const std::function<void()>& change);

  // Gives a draft its name. Returns false if that is taken and `replace` is not set.
  bool publish(bool replace);
  void copy_permissions_of(const std::filesystem::path& other) {
    file_->copy_permissions_of(other);
  }
  FileSystem& file_system() const { return system_; }
  // A change that would make the file larger fails, and `was_full` tells that this is why.
  void set_size_limit(uint64_t size_bytes) { limit_bytes_ = size_bytes; }
  bool was_full() const { return was_full_; }
  // This counts the records of changes that failed, too.
  uint64_t bytes_written() const { return bytes_written_; }

  bool can_punch_holes();
  // Gives the committed freed space back to the disk. It is harmless to do that again, which
  // finishes what a kill has left undone.
  void punch_holes();
  // A hole has only whole sectors. This follows `punch_holes`, and writes zeros over the freed
  // bytes that share a sector with live ones.
  void wipe_freed_space();

  // The functions below belong inside `transact`. Those for blocks may be called from several
  // threads.

  // Returns true to the first caller that asks about this block, who must see to it that a good
  // copy is stored.
  bool claim_block(Digest id);
  void append_block(Digest id, ByteView coded);
  // Stores the segment unless a good copy is there, and returns its id.
  Digest put_segment(const Segment& segment);
  // Stores the profile's record, and makes it the archive's choice for its model. Its chunks are
  // left to the caller.
  void put_profile(const Profile& profile);
  // These leave the table of tokens to the caller.
  void put_session(const Session& session);
  void remove_session(std::string_view name);
  void put_use(std::string_view name, Use use);
  void put_note(Digest key, ByteView content);
  // Stores another archive's block, segment, profile or note as it is.
  void copy_record(const RecordHeader& header, ByteView payload) {
    append(header.kind, header.key, payload);
  }
  // Writes the index anew, with only the sessions, the notes and these records, and lists all else
  // as freed. `punch_holes` must follow the commit.
  void free_all_but(const LiveRecords& live);

 private:
  ArchiveWriter(std::unique_ptr<File> file, FileSystem& system);

  uint64_t attempt(const std::function<void()>& change);
  void append(RecordKind kind, Digest key, ByteView payload);
  uint64_t flush_index();
  void commit();
  void write_slots(const Commit& commit);
  void roll_back() noexcept;

  FileSystem& system_;
  bool remove_if_unused_ = false;
  bool is_draft_ = false;
  bool slots_touched_ = false;
  uint64_t limit_bytes_ = UINT64_MAX;
  std::atomic<bool> was_full_ = false;
  std::atomic<bool> has_new_quick_block_ = false;  // Blocks are appended from many threads.
  std::atomic<uint64_t> bytes_written_ = 0;
  Commit pending_;
  std::unordered_set<Digest, DigestHash> claimed_;
};

}  // namespace kvtrie
