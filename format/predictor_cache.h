#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <mutex>

#include "codec/profile/predictor.h"
#include "format/digest.h"

namespace kvtrie {

// The predictors that were loaded last. Thread-safe: one thread loads, and the others wait for it.
class PredictorCache {
 public:
  template <class Load>
  std::shared_ptr<const Predictor> get(Digest profile, uint32_t index, const Load& load) {
    const Key key{profile, index};
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(entries_, key, &Entry::first);
    if (found != entries_.end()) return found->second;
    if (entries_.size() == kMostEntries) entries_.pop_front();
    return entries_.emplace_back(key, std::make_shared<const Predictor>(load())).second;
  }

 private:
  // Two kinds of section at two levels. Each may take hundreds of megabytes.
  static constexpr size_t kMostEntries = 4;
  using Key = std::pair<Digest, uint32_t>;
  using Entry = std::pair<Key, std::shared_ptr<const Predictor>>;

  std::mutex mutex_;
  std::deque<Entry> entries_;
};

}  // namespace kvtrie
