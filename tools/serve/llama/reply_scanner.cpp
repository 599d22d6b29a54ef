#include "tools/serve/llama/reply_scanner.h"

#include <array>
#include <charconv>

namespace kvtrie {
namespace {

// The longest key below has 26 characters, which leaves room for any number after it.
constexpr size_t kLongestField = 64;
// A larger number is no real count, and might not fit the integers that it is converted to.
constexpr double kLargestCount = 1e9;

// Inside a string the quotes would be escaped, so generated text cannot pass for one of these.
constexpr auto kFields =
    std::to_array<std::pair<std::string_view, std::optional<double> ReplyCounts::*>>({
        {R"("cache_read_input_tokens":)", &ReplyCounts::reused_tokens},
        {R"("cached_tokens":)", &ReplyCounts::reused_tokens},
        {R"("cache_n":)", &ReplyCounts::reused_tokens},
        {R"("output_tokens":)", &ReplyCounts::generated_tokens},
        {R"("predicted_n":)", &ReplyCounts::generated_tokens},
        {R"("prompt_n":)", &ReplyCounts::prefilled_tokens},
        {R"("prompt_ms":)", &ReplyCounts::prefill_ms},
    });

constexpr auto kLastEvents = std::to_array<std::string_view>(
    {"data: [DONE]\n", "event: message_stop\n", "event: response.completed\n", R"("stop":true)"});

}  // namespace

void ReplyScanner::scan(std::string_view piece) {
  counts_.bytes += piece.size();
  carry_ += piece;
  for (const auto& [key, field] : kFields) {
    const size_t at = carry_.rfind(key);
    if (at == std::string::npos) continue;
    double number = -1;
    std::from_chars(&carry_[at + key.size()], carry_.data() + carry_.size(), number);
    if (number >= 0 && number <= kLargestCount) counts_.*field = number;
  }
  for (const std::string_view event : kLastEvents)
    has_last_event_ = has_last_event_ || carry_.find(event) != std::string::npos;
  if (carry_.size() > kLongestField) carry_.erase(0, carry_.size() - kLongestField);
}

}  // namespace kvtrie
