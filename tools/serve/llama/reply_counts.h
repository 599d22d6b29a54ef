#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace kvtrie {

// Picks out what a reply says about the server's work as its pieces pass, in any of the server's
// APIs. A count stays empty if the reply does not give it.
class ReplyCounts {
 public:
  void scan(std::string_view piece);

  uint64_t bytes = 0;
  bool has_ended = false;  // The stream's last event has passed, at which clients may hang up.
  std::optional<double> reused_tokens;
  std::optional<double> generated_tokens;
  std::optional<double> prefilled_tokens;
  std::optional<double> prefill_ms;

 private:
  std::string carry_;  // This keeps a piece's end, as a field may go on in the next.
};

}  // namespace kvtrie
