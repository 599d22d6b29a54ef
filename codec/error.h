#pragma once

#include <fmt/format.h>

#include <utility>

#include "codec/error_type.h"

namespace kvtrie {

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
