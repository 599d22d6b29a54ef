#pragma once

// The container is an archive's file: two commit slots, and then records that are only ever
// appended. It lets the layers above find and store records by key, and codes no rows.
//
//   header.h          has the **commit slots**, two copies of where the file ends and its index is;
//   record.h          frames each record with its kind, its key and checksums;
//   index.h           maps keys to records, in a copy-on-write radix tree that lies in the file;
//   freed_space.h     lists the ranges of the file that have been given back to the disk;
//   archive.h         reads one committed state;
//   archive_writer.h  adds to it in transactions;
//   notes.h           keeps what no session needs, and may be lost;
//   profile_file.h    reads and writes a profile as a file of its own.
//
// A commit appends its records and the changed index nodes, syncs, and then writes and syncs each
// slot in turn. So a crash leaves the old state or the new. A record never changes or moves, which
// is why readers need no lock. A writer holds an exclusive one.
//
// Of two records with one kind and key the later counts, so a good copy **heals** a bad one. A
// damaged index is rebuilt by scanning the records. Removing a session frees no space until its
// records are freed in place, or format/compact writes a new file.

#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "format/container/freed_space.h"
#include "format/container/header.h"
#include "format/container/index.h"
#include "format/container/part_cache.h"
#include "format/container/record.h"
#include "format/records/limits.h"
#include "format/records/profile.h"
#include "format/records/session.h"

namespace kvtrie {

// An entry says where a live session's record lies.
struct SessionEntry {
  std::string name;
  uint64_t offset = 0;
};

// This lists what an archive has been found to suffer from, apart from damage to its sessions.
struct Health {
  // This is harmless: the other commit slot serves, and the next commit mends it.
  bool slot_damaged = false;
  bool commits_lost = false;   // The file is cut short, or both commit slots are damaged.
  bool index_rebuilt = false;  // The index was made again from the records.
  bool records_lost = false;   // Some records of sessions or removals were not found then.
};

// An Archive reads one committed state of an archive. A reader takes no lock, and later commits and
// compactions do not disturb it. If space is freed in place beneath it, it goes on in the newest
// commit, and throws FreedError only for the records that are gone. Blocks and profiles may be read
// from several threads.
class Archive {
 public:
  explicit Archive(std::unique_ptr<File> file);
  explicit Archive(const std::filesystem::path& path, FileSystem& system = local_file_system())
      : Archive(system.open(path, Access::kRead)) {}
  virtual ~Archive() = default;

  const std::filesystem::path& path() const { return file_->path(); }
  const File& file() const { return *file_; }
  uint64_t size_bytes() const { return end_; }
  // Returns the disk space that the file needs, which is its size less its holes.
  uint64_t occupied_bytes();
  Features features() const { return features_; }
  const Health& health() const { return health_; }

  // Returns the live sessions, sorted by name.
  std::vector<SessionEntry> sessions();
  std::optional<SessionEntry> find_session(Digest key);
  std::optional<SessionEntry> find_session(std::string_view name) {
    return find_session(session_key(name));
  }
  // Returns the session of that name, and throws if there is none.
  SessionEntry require_session(std::string_view name);

  SessionInfo read_info(const SessionEntry& entry);
  Session read_session(const SessionEntry& entry);
  // Returns the session's record of use, or zeros if that is missing or damaged.
  Use read_use(std::string_view name);
  std::shared_ptr<const Segment> read_segment(Digest id);

  // Returns the header of the record that the index has for this key, if it is sound.
  std::optional<RecordHeader> find_record(IndexTable table, RecordKind kind, Digest key);
  // Throws if the payload fails its checksum.
  ByteView read_record(const RecordHeader& header, Scratch<uint8_t>& scratch) const;

  // Returns where the block lies, if it is there and its header is sound.
  std::optional<RecordHeader> find_block(Digest id);
  ByteView read_block(Digest id, Scratch<uint8_t>& scratch);

  // Returns where the profile's record lies, if it is there and its header is sound.
  std::optional<RecordHeader> find_profile(Digest id);
  Profile read_profile(Digest id);
  std::vector<Digest> profiles();

  // Returns the sound headers of all notes (notes.h).
  std::vector<RecordHeader> notes();
  // These are the parts of profiles that have been loaded from this archive, and found sound.
  LoadedProfiles& loaded_profiles() { return loaded_profiles_; }
  // Parts that outlive the archive are kept in `lasting` too, and are not decoded again by the next
  // archive that is given it. It may be null.
  void keep_profiles_in(LoadedProfiles* lasting) { lasting_profiles_ = lasting; }
  LoadedProfiles* lasting_profiles() const { return lasting_profiles_; }

  std::optional<std::string> look_up(IndexTable table, Digest key);
  Index& index() { return index_; }
  // Reads every node; if one is damaged, rebuilds the index.
  void check_index();
  // Rebuilds the index from the records, in memory. The table of tokens is left empty, for
  // TokenIndex to fill.
  void rebuild_index();

  // Returns what has been freed in place. Throws if that list is damaged.
  FreedSpace read_freed_space();
  // Returns whether another writer has freed space since this archive was opened.
  bool was_freed_since_opened() const;
  // From now on a record that was freed counts as damaged. The caller must tell the two apart.
  void take_freed_records_for_damage() { tells_freed_records_ = false; }

  void set_session_limit(uint64_t size_bytes) { session_limit_bytes_ = size_bytes; }
  void check_session_limit(const SessionInfo& info) const;
  // Lets sessions be read that a lost record may have replaced or removed. Returns false if there
  // are none.
  bool accept_doubtful_sessions() { return std::exchange(doubtful_before_, 0) != 0; }

 protected:
  // Enters a record in the index. Only segments, sessions and profiles need their payload.
  void enter(const RecordHeader& header, ByteView payload);
  // Goes back to the state of `commit_`, with nothing cached.
  void reset();

  std::unique_ptr<File> file_;
  Slots slots_;
  Commit commit_;
  std::atomic<uint64_t> end_ = 0;
  Features features_ = 0;  // A writer's include those of its uncommitted sessions.
  Index index_;
  std::mutex index_mutex_;
  // A writer cannot rebuild the index beneath its own changes.
  bool rebuilds_on_damage_ = true;
  bool holds_lock_ = false;
  std::unordered_map<Digest, std::shared_ptr<const Segment>, DigestHash> segments_;

 private:
  Commit last_whole_commit() const;
  template <class Work>
  auto with_index(const Work& work);
  struct Freeing {
    Commit commit;
    uint64_t record_offset = 0;  // This is where its free record lies.
  };
  // Returns the newest commit, if it has freed space at or after the offset `end`.
  std::optional<Freeing> freeing_after(uint64_t end) const;
  // Throws FreedError if the record at that offset has been freed since the archive was opened, or
  // with no offset, if any has.
  void check_not_freed(std::optional<uint64_t> offset) const;
  void open_index();
  // Reads the payload of a record whose key is its payload's hash, and checks that hash.
  ByteView hashed_payload(const std::optional<RecordHeader>& header, std::string_view what,
                          Scratch<uint8_t>& scratch) const;
  ByteView session_payload(const SessionEntry& entry, Scratch<uint8_t>& scratch);

  Health health_;
  uint64_t doubtful_before_ = 0;
  uint64_t opened_end_ = 0;
  bool tells_freed_records_ = true;
  uint64_t session_limit_bytes_ = kDefaultSessionLimitBytes;
  LoadedProfiles loaded_profiles_;
  LoadedProfiles* lasting_profiles_ = nullptr;
};

}  // namespace kvtrie
