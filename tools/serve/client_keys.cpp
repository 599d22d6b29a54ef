#include "tools/serve/client_keys.h"

namespace kvtrie {
namespace {

// A server with no key accepts any, so clients could otherwise fill the memory.
constexpr size_t kMostRemembered = 1024;

}  // namespace

KeyTag key_tag_of(const HttpRequest& request) {
  constexpr std::string_view kScheme = "Bearer ";
  std::string key = request.header("Authorization").value_or("");
  if (key.empty()) key = request.header("X-Api-Key").value_or("");
  if (key.starts_with(kScheme)) key.erase(0, kScheme.size());
  return checksum_of(bytes_of(key)) | 1U;
}

void KnownKeys::record(const HttpRequest& request, bool is_accepted) {
  const KeyTag tag = key_tag_of(request);
  const std::scoped_lock lock(mutex_);
  if (!is_accepted) accepted_.erase(tag);
  if (is_accepted && accepted_.size() < kMostRemembered) accepted_.insert(tag);
  has_verdict_ = true;
}

bool KnownKeys::would_accept(const HttpRequest& request) {
  const std::scoped_lock lock(mutex_);
  return !has_verdict_ || accepted_.contains(key_tag_of(HttpRequest())) ||
         accepted_.contains(key_tag_of(request));
}

}  // namespace kvtrie
