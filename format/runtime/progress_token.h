#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace kvtrie {

enum class WorkUnit : uint8_t { kBytes, kTokens, kPlanes, kSteps };

// Carries reports of progress up to a front end, and cancellation back down. Work is divided into
// stages, each of which counts one unit.
class ProgressToken {
 public:
  struct Listener {
    // An empty stage means that the last one has ended.
    std::function<void(std::string_view stage, uint64_t total, WorkUnit unit)> on_stage;
    // This is called often, on any thread. It cancels the work by throwing.
    std::function<void(uint64_t amount)> on_advance;
  };

  void listen(Listener listener) { listener_ = std::move(listener); }

  void begin(std::string_view stage, uint64_t total, WorkUnit unit = WorkUnit::kBytes) {
    unit_ = unit;
    if (listener_.on_stage) listener_.on_stage(stage, total, unit);
  }
  void end() { begin({}, 0); }

  // Work in another unit than the stage's is not counted. Throws if the work is cancelled.
  void advance(uint64_t amount, WorkUnit unit = WorkUnit::kBytes) const {
    if (listener_.on_advance) listener_.on_advance(unit == unit_ ? amount : 0);
  }
  void check_cancelled() const { advance(0); }

 private:
  Listener listener_;
  WorkUnit unit_ = WorkUnit::kBytes;
};

}  // namespace kvtrie
