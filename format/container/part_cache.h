#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <mutex>

#include "codec/lossy/basis.h"
#include "format/records/digest.h"

namespace kvtrie {

// The parts of profiles that were loaded last. Thread-safe: one thread loads a part, and the others
// that need it wait.
template <class Part, size_t kMostEntries>
class PartCache {
 public:
  template <class Load>
  std::shared_ptr<const Part> get(Digest profile, uint32_t index, const Load& load) {
    const std::shared_ptr<Entry> entry = entry_for({profile, index});
    const std::scoped_lock lock(entry->mutex);
    if (!entry->part) entry->part = std::make_shared<const Part>(load());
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

// For two kinds of section: predictors of two levels, or a basis and its three small refinements.
// Each may take hundreds of megabytes.
using PredictorCache = PartCache<Predictor, 4>;
using BasisCache = PartCache<LoadedBasis, 8>;

}  // namespace kvtrie
