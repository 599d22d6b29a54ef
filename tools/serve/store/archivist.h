#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <thread>

#include "tools/library/serving_record.h"
#include "tools/serve/store/converter.h"
#include "tools/serve/store/saved_slot.h"

namespace kvtrie {

class SlotThinner;

// The archivist is the proxy's only writer of the archive. It stores saved slots in order, on a
// thread of its own, and in between keeps room for the next. It holds the writer's lock only while
// it writes, and while another command has that, the slot files wait. Any thread may call it.
class Archivist {
 public:
  Archivist(StoreOptions options, DiskBudget& budget, SlotFolder& folder, Counters& counters);
  ~Archivist();
  Archivist(const Archivist&) = delete;
  Archivist& operator=(const Archivist&) = delete;

  void store(SavedSlot saved);
  // Returns the file of that session if it is still waiting to be stored, or else null.
  std::shared_ptr<SlotFile> waiting_file(const std::string& name);
  // Returns whether the archive's session of that name is the one that was last given to `store`.
  bool has_stored(const std::string& name);
  // Returns whether that session, of that size, may never get into the archive.
  bool may_lose(const std::string& name, uint64_t file_bytes);
  // Returns once nothing is waiting, or what is waiting is held up by more than its own writing.
  void wait_until_stored();
  bool is_bounded() const { return budget_.is_bounded(); }
  // A use is recorded with the next write.
  void note_use(const std::string& name);

  // Adds to the serving record, which is written after the next save, or within a few seconds.
  void record(const ServingRecord& more);
  ServingRecord unwritten_record();

  // Returns once all that has been handed in is in the archive, or has failed.
  void flush(const Abandoned& is_abandoned);

  // Returns a slot file of that size. If there is no room, this waits while saves are being stored,
  // but with `is_urgent` hardly at all for anything else. It evicts for the file only if its size
  // `is_sure`. Throws if there is still no room.
  std::shared_ptr<SlotFile> create_file(SlotFolder& folder, uint64_t bytes, bool is_sure,
                                        const std::function<bool()>& is_urgent,
                                        const Abandoned& is_abandoned);

  // These are for the trainer. The first returns how many new tokens have been stored since the
  // start.
  uint64_t stored_tokens() const { return stored_tokens_; }
  // While this is set, the model's new sessions are stored exactly although there is a profile, so
  // that a better one can be trained. The approval of that ends it.
  void collect_exact_rows(const ModelIdentity& model, bool collects);
  // While any of these lives, the space of thinned sessions is freed only if room is needed,
  // because a trainer may be reading them.
  std::shared_ptr<void> defer_freeing() const { return deferral_; }
  // The result is ready once any new profile has been stored, and has the error if it could not be.
  std::future<void> approve(Approval approval);

  // From now on, a slot that cannot be stored makes `finish` return false.
  void begin_to_finish();
  // Stores what is waiting, and ends the thread. A background copy is left for the next start.
  bool finish();

 private:
  void run();
  // Returns false if the slot is to be tried again.
  bool try_to_store(const SavedSlot& saved);
  // These two return false if the archive keeps its own session of that name instead.
  bool store_now(const SavedSlot& saved);
  bool store_as(const SavedSlot& saved, const CodingSpec& coding);
  bool may_be_lossy_now(const SavedSlot& saved);
  void take_approvals();
  bool is_collecting(const ModelIdentity& model);
  void write_record(std::unique_lock<std::mutex>& lock);
  SpaceKeeper::Shrunk shrink(uint64_t wanted_bytes, const std::function<bool()>& should_pause);
  uint64_t unshared_bytes(const Import& import, const ServedModel& model);
  void thin_earlier_turns(SlotThinner& thinner, ArchiveWriter& archive, uint64_t added_bytes);
  // Returns whether there is more to do.
  bool try_to_tidy();
  bool is_out_of_time();

  StoreOptions options_;
  std::shared_ptr<void> deferral_ = std::make_shared<bool>();
  DiskBudget& budget_;
  Counters& counters_;

  // These belong to the thread.
  Runtime runtime_;
  Repository repository_;
  SpaceKeeper space_;
  Converter converter_;
  // A save adds about this share of the bytes of its new rows, by codec.
  std::map<Codec, double> stored_shares_;
  bool stores_exactly_ = true;  // The last session was stored so.
  int failures_ = 0;            // The first waiting slot has failed this often.
  int waits_for_writer_ = 0;
  bool has_archive_ = false;  // It was there at the start, or at the last save.

  std::mutex mutex_;
  std::condition_variable woken_;
  std::deque<SavedSlot> waiting_;
  std::deque<std::string> stored_;
  bool has_failed_lately_ = false;
  std::map<std::string, int> uses_;
  std::deque<std::pair<Approval, std::promise<void>>> approvals_;
  std::set<uint64_t> collected_models_;
  ServingRecord record_;
  std::optional<Clock::time_point> record_due_;
  bool is_writing_record_ = false;
  bool wants_tidying_ = true;
  bool has_looked_ = false;  // The budget knows the archive's size.
  bool counts_losses_ = false;
  bool has_lost_ = false;
  std::optional<Clock::time_point> finishing_since_;
  std::atomic<bool> is_storing_ = false;
  std::atomic<bool> has_backlog_ = false;    // Some exact sessions may be waiting to become lossy.
  std::atomic<bool> is_collecting_ = false;  // This is so for any model.
  std::atomic<uint64_t> stored_tokens_ = 0;
  std::jthread thread_;
};

}  // namespace kvtrie
