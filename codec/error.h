#pragma once

#include <fmt/format.h>

#include <string_view>
#include <utility>

#include "codec/error_type.h"
#include "codec/remedy.h"

namespace kvtrie {

template <class... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(kind, fmt::format(format, std::forward<Args>(args)...));
}

// An error that the user can do something about. Below the front ends its message is the cause
// alone; see `explain`.
class RemediableError : public Error {
 public:
  RemediableError(ErrorKind kind, Remedy remedy, const std::string& cause)
      : Error(kind, cause), remedy_(remedy) {}
  Remedy remedy() const noexcept { return remedy_; }

 private:
  Remedy remedy_;
};

template <class... Args>
[[noreturn]] void fail(ErrorKind kind, Remedy remedy, fmt::format_string<Args...> format,
                       Args&&... args) {
  throw RemediableError(kind, remedy, fmt::format(format, std::forward<Args>(args)...));
}

inline Remedy remedy_of(const std::exception& error) {
  const auto* const remediable = dynamic_cast<const RemediableError*>(&error);
  return remediable != nullptr ? remediable->remedy() : Remedy::kNone;
}

// A front end's words for each remedy. They are empty where it offers none.
using RemedyWording = std::string_view (*)(Remedy);

// Returns the line that a user sees: the cause, and then the remedy.
inline std::string explain(std::string_view cause, Remedy remedy, RemedyWording wording) {
  const std::string_view advice = wording(remedy);
  return advice.empty() ? std::string(cause) : fmt::format("{}; {}", cause, advice);
}
inline std::string explain(const std::exception& error, RemedyWording wording) {
  return explain(error.what(), remedy_of(error), wording);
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
    fail(ErrorKind::kCorrupt, remedy_of(error), "{} is damaged: {}", owner, error.what());
  }
}

}  // namespace kvtrie
