#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <mutex>

#include "codec/lossy/basis.h"
#include "format/hash/digest.h"

namespace kvtrie {

// Keeps the parts of profiles that were loaded last. It is thread-safe: one thread loads a part,
// and the others that need it wait.
template <class Part, size_t kMostEntries>
class PartCache {
 public:
  // `load` returns the part, and is called only if the cache does not have it.
  template <class Load>
  std::shared_ptr<const Part> get(Digest profile, uint32_t index, const Load& load) {
    const std::shared_ptr<Entry> entry = entry_for({profile, index});
    const std::scoped_lock lock(entry->mutex);
    if (!entry->part) entry->part = load();
    return entry->part;
  }

 private:
  using Key = std::pair<Digest, uint32_t>;
  struct Entry {
    Key key;
    std::mutex mutex;
    std::shared_ptr<const Part> part;
  };

  std::shared_ptr<Entry> entry_for(const Key& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(entries_, key, &Entry::key);
    if (found != entries_.end()) return *found;
    if (entries_.size() == kMostEntries) entries_.pop_front();
    entries_.push_back(std::make_shared<Entry>());
    entries_.back()->key = key;
    return entries_.back();
  }

  std::mutex mutex_;
  std::deque<std::shared_ptr<Entry>> entries_;
};

// There is room for two kinds of section, each with predictors of two coding levels, or a basis and
// its three small refinements. A part may take hundreds of megabytes.
struct LoadedProfiles {
  PartCache<Predictor, 4> predictors;
  PartCache<LoadedBasis, 8> bases;
};

}  // namespace kvtrie
