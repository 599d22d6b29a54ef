#pragma once

#include <unistd.h>

#include <cerrno>
#include <utility>

namespace kvtrie {

// Returns 0 if a call that gave `result` has succeeded, and else its error number.
inline int error_of(int result) { return result == 0 ? 0 : errno; }

// Owns a file descriptor, or none if the number is negative.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  explicit operator bool() const { return number_ >= 0; }
  int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

}  // namespace kvtrie
