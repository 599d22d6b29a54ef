#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <utility>

namespace kvtrie {

// Bounds the memory that clients can make the proxy use: for their bodies, for parsing those, and
// for replies that they have not read yet. Any thread may use it.
class MemoryBudget {
 public:
  // A claim gives its bytes back when it ends. It is false if they were not granted.
  class Claim {
   public:
    Claim() = default;
    Claim(MemoryBudget& budget, uint64_t bytes) : budget_(&budget), bytes_(bytes) {}
    Claim(Claim&& other) noexcept
        : budget_(std::exchange(other.budget_, nullptr)), bytes_(other.bytes_) {}
    Claim& operator=(Claim&& other) noexcept {
      std::swap(budget_, other.budget_);
      std::swap(bytes_, other.bytes_);
      return *this;
    }
    ~Claim() {
      if (budget_ != nullptr) budget_->left_bytes_ += bytes_;
    }
    explicit operator bool() const { return budget_ != nullptr; }

   private:
    MemoryBudget* budget_ = nullptr;
    uint64_t bytes_ = 0;
  };

  explicit MemoryBudget(uint64_t bytes) : left_bytes_(bytes), spared_bytes_(bytes / kSparedPart) {}

  Claim try_claim(uint64_t bytes) {
    // Large claims leave a part of the budget, so that they never shut out ordinary requests.
    const uint64_t needed =
        bytes + (bytes > std::min(kOrdinaryBytes, spared_bytes_ / kSparedPart) ? spared_bytes_ : 0);
    for (uint64_t left = left_bytes_; left >= needed;) {
      if (left_bytes_.compare_exchange_weak(left, left - bytes)) return {*this, bytes};
    }
    return {};
  }

 private:
  static constexpr uint64_t kSparedPart = 4;
  static constexpr uint64_t kOrdinaryBytes = uint64_t{8} << 20;

  std::atomic<uint64_t> left_bytes_;
  const uint64_t spared_bytes_;
};

}  // namespace kvtrie
