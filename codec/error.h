#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

namespace kvtrie {

enum class ErrorKind : uint8_t {
  kIo,
  kInvalidArgument,
  kCorrupt,
  kUnsupported,  // also: past a limit
  kModelMismatch,
  kInterrupted,
};

// The one exception type. Its message is a single line, written for the user.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const noexcept { return kind_; }

 private:
  ErrorKind kind_;
};

template <class... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(kind, fmt::format(format, std::forward<Args>(args)...));
}

// Runs `work`, and returns false if it met damaged data. Other errors pass through.
template <class Work>
bool survives_damage(const Work& work) {
  try {
    work();
    return true;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kCorrupt) throw;
    return false;
  }
}

// Runs `work`. If it meets damaged data, the error says whose data that is.
template <class Work>
auto naming_damage(std::string_view owner, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kCorrupt) throw;
    fail(ErrorKind::kCorrupt, "{} is damaged: {}", owner, error.what());
  }
}

}  // namespace kvtrie
