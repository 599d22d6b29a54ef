#include "tools/serve/llama/server_guards.h"

namespace kvtrie {

bool is_loopback(std::string_view host) {
  constexpr std::string_view kMapped = "::ffff:";
  if (host.starts_with(kMapped)) host.remove_prefix(kMapped.size());
  const bool is_numeric = host.find_first_not_of("0123456789.") == std::string_view::npos;
  return host == "localhost" || host == "::1" || (is_numeric && host.starts_with("127."));
}

// The route /predict passes a request on to any other. A prefix that the proxy was not told of must
// not hide a route.
bool is_tool_route(std::string_view route) {
  return route.ends_with("/tools") || route.ends_with("/cors-proxy") || route.ends_with("/predict");
}

void present_as_direct(HttpRequest& request, const HttpAddress& upstream) {
  const std::optional<std::string> host = request.header("Host");
  if (!host || is_loopback(request.local_address) || !is_loopback(upstream.host)) return;
  const std::string origin = HttpAddress{.host = upstream.host, .port = upstream.port}.url();
  const auto authority_of = [](std::string_view url) {
    const size_t at = url.find("://");
    return at != std::string_view::npos ? url.substr(at + 3) : "";
  };
  for (auto& [name, value] : request.headers) {
    if (is_same_header(name, "Host")) value = authority_of(origin);
    if (is_same_header(name, "Origin") && is_same_header(authority_of(value), *host))
      value = origin;
  }
}

}  // namespace kvtrie
