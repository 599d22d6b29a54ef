#include "tools/serve/dashboard.h"

#include <random>

#include "codec/error.h"

namespace kvtrie {
namespace {

constexpr std::string_view kRoute = "/kvtrie";

HttpReply reply_with(int status, std::string body) {
  return {.status = status,
          .headers = {{"Content-Type", status == kHttpOk ? "text/html; charset=utf-8"
                                                         : "text/plain; charset=utf-8"},
                      {"Content-Security-Policy",
                       "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; "
                       "frame-ancestors 'none'"},
                      {"Cache-Control", "no-store"},
                      {"Referrer-Policy", "no-referrer"},
                      {"X-Content-Type-Options", "nosniff"}},
          .body = std::move(body)};
}

// This takes as long wherever the two differ.
bool is_same_secret(std::string_view given, std::string_view secret) {
  unsigned difference = given.size() == secret.size() ? 0 : 1;
  for (size_t i = 0; i < given.size(); ++i)
    difference |= static_cast<unsigned char>(given[i] ^ secret[i % secret.size()]);
  return difference == 0;
}

}  // namespace

Dashboard::Dashboard(std::string host, std::string token, Render render)
    : host_(std::move(host)), token_(std::move(token)), render_(std::move(render)) {
  std::random_device random;
  if (token_.empty())
    token_ = fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

bool Dashboard::has_route(std::string_view route) {
  return route.starts_with(kRoute) &&
         (route.size() == kRoute.size() || route[kRoute.size()] == '/');
}

std::string Dashboard::target() const {
  return fmt::format("{}/?token={}", kRoute, encode_for_query(token_));
}

// Another site can point a name of its own at this machine, but cannot be reached by an address.
bool Dashboard::is_own_host(const std::string& authority) const {
  const std::string_view host = std::string_view(authority).substr(0, authority.find(':'));
  const bool is_address =
      authority.starts_with('[') ||
      (!host.empty() && host.find_first_not_of("0123456789.") == std::string_view::npos);
  return is_address || is_same_header(host, "localhost") || is_same_header(host, host_);
}

HttpReply Dashboard::answer(const HttpRequest& request) {
  if (!is_own_host(request.header("Host").value_or("")))
    return reply_with(kHttpForbidden, "kvtrie: open this page by localhost or by an IP address\n");
  if (!is_same_secret(request.parameter("token").value_or(""), token_)) {
    return reply_with(kHttpUnauthorized,
                      "kvtrie: this page needs its token; open the address that serve printed\n");
  }
  if (request.method != "GET" && request.method != "HEAD")
    return reply_with(kHttpMethodNotAllowed, "kvtrie: this page changes nothing\n");
  const std::scoped_lock lock(mutex_);
  try {
    return reply_with(kHttpOk, render_({.token = token_,
                                        .search = request.parameter("grep"),
                                        .conversation = request.parameter("show")}));
  } catch (const Error& error) {
    return reply_with(
        error.kind() == ErrorKind::kInvalidArgument ? kHttpNotFound : kHttpUnavailable,
        fmt::format("kvtrie: {}\n", error.what()));
  }
}

}  // namespace kvtrie
