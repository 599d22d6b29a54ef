#pragma once

#include <functional>
#include <string_view>

#include "codec/error.h"

namespace kvtrie {

// A note says what is going on. A warning says that a result may not be what the user expects.
enum class Severity : uint8_t { kNote, kWarning };

// Carries what the user should hear of, short of an error, to a front end. By default it is
// dropped.
class Notices {
 public:
  using Listener = std::function<void(Severity, std::string_view text, Remedy)>;

  Notices() = default;
  explicit Notices(Listener listener) : listener_(std::move(listener)) {}

  void note(std::string_view text, Remedy remedy = Remedy::kNone) const {
    if (listener_) listener_(Severity::kNote, text, remedy);
  }
  void warn(std::string_view text, Remedy remedy = Remedy::kNone) const {
    if (listener_) listener_(Severity::kWarning, text, remedy);
  }

 private:
  Listener listener_;
};

}  // namespace kvtrie
