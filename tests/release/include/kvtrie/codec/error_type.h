#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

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

}  // namespace kvtrie
