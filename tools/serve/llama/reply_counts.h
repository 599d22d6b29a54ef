#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace kvtrie {

// What a reply says of the server's work, picked out as it passes, whichever API it is of.
class ReplyCounts {
 public:
  void scan(std::string_view piece);

  uint64_t bytes = 0;
  bool has_ended = false;  // by its last event, at which clients hang up
  std::optional<double> reused_tokens;
  std::optional<double> generated_tokens;
  std::optional<double> prefilled_tokens;
  std::optional<double> prefill_ms;

 private:
  std::string carry_;  // for a field that two pieces share
};

}  // namespace kvtrie
