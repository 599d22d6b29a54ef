#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "codec/error.h"

namespace kvtrie {

enum class Counter : uint8_t {
  kRequests,
  kPromptTokens,
  kReusedTokens,
  kRestores,
  kRestoredTokens,
  kRestoreSeconds,
  kSaves,
  kSaveSeconds,
  kArchiveBytes,
  kSlotFileBytes,
  kEvictions,
  kWarnings,
  kRestarts,
  kHousekeepingBytes,
  kRefusals,
  kProfilesTrained,
  kConversions,
  kTrainingSeconds,
};

// Holds the proxy's log and its metrics. Any thread may use it.
class Counters {
 public:
  using Line = std::function<void(std::string_view)>;

  Counters(Line note, Line warn, RemedyWording wording)
      : note_(std::move(note)), warn_(std::move(warn)), wording_(wording) {}

  template <class Number>
  void add(Counter counter, Number amount) {
    values_[static_cast<size_t>(counter)] += static_cast<double>(amount);
  }
  double value(Counter counter) const { return values_[static_cast<size_t>(counter)]; }
  void note(std::string_view line) const { note_(line); }
  void warn(std::string_view line) {
    add(Counter::kWarnings, 1);
    warn_(line);
  }

  // Returns true the first time that it is given this text. A line that would only repeat itself is
  // logged under that condition.
  bool is_news(const std::string& text) {
    const std::scoped_lock lock(mutex_);
    return told_.insert(text).second;
  }

  // Returns the cause with the remedy in the words of the command line.
  std::string explain(std::string_view cause, Remedy remedy) const {
    return kvtrie::explain(cause, remedy, wording_);
  }

  // Runs `work`. If that throws, this logs a warning of `outcome` and the cause, and returns false.
  // Work that was interrupted gets no warning.
  bool attempt(std::string_view outcome, const std::function<void()>& work);

  std::vector<std::pair<std::string, double>> values() const;
  // Returns the counters in Prometheus's text format. `hides_sharing` leaves out those that tell
  // how much of a prompt the archive had already.
  std::string exposition(bool hides_sharing) const;

 private:
  Line note_;
  Line warn_;
  RemedyWording wording_;
  std::mutex mutex_;
  std::set<std::string> told_;
  std::array<std::atomic<double>, static_cast<size_t>(Counter::kTrainingSeconds) + 1> values_{};
};

}  // namespace kvtrie
