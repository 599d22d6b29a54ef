#pragma once

#include <chrono>
#include <mutex>
#include <string>

#include "format/runtime/progress_token.h"
#include "tools/cli/cli.h"

namespace kvtrie {

// Draws one line on the terminal, with the rate and the time left. It appears only once work has
// taken a moment. The class is thread-safe.
class ProgressLine {
 public:
  explicit ProgressLine(const Environment& environment) : environment_(environment) {}

  void set_visible(bool visible) { visible_ = visible; }
  void begin(std::string_view label, uint64_t total, WorkUnit unit);
  // Counts `amount` as done. Throws if the user has interrupted the command.
  void advance(uint64_t amount);
  // Erases the line, to make room for other output.
  void erase();

 private:
  using Clock = std::chrono::steady_clock;

  const Environment& environment_;
  std::mutex mutex_;
  bool visible_ = false;
  bool drawn_ = false;
  std::string label_;
  WorkUnit unit_ = WorkUnit::kBytes;
  uint64_t total_ = 0;
  uint64_t done_ = 0;
  Clock::time_point start_;
  Clock::time_point next_draw_;
};

}  // namespace kvtrie
