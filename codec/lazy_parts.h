#pragma once

#include <atomic>
#include <mutex>
#include <vector>

namespace kvtrie {

// Holds parts that are made when they are first needed. All the threads that need them meanwhile
// share the work.
template <class Part>
class LazyParts {
 public:
  // Returns make(0) to make(count - 1). Every call must have the same arguments.
  template <class Make>
  const std::vector<Part>& get(size_t count, const Make& make) {
    std::call_once(has_room_, [&] {
      parts_.resize(count);
      is_made_ = std::vector<std::once_flag>(count);
    });
    const auto require = [&](size_t i) {
      std::call_once(is_made_[i], [&] { parts_[i] = make(i); });
    };
    for (size_t i = next_++; i < count; i = next_++) require(i);
    for (size_t i = 0; i < count; ++i) require(i);
    return parts_;
  }

 private:
  std::once_flag has_room_;
  std::vector<Part> parts_;
  std::vector<std::once_flag> is_made_;
  std::atomic<size_t> next_ = 0;
};

}  // namespace kvtrie
