#pragma once

#include <mutex>

#include "tools/http/http.h"

namespace kvtrie {

// The dashboard is a page under /kvtrie/ that shows what the archive holds. That is users' text, so
// it has a token of its own, gives no other site leave to read it, and changes nothing.
class Dashboard {
 public:
  struct Query {
    std::string token;  // The page's links and its form must pass this on.
    std::optional<std::string> search;
    std::optional<std::string> conversation;
  };
  // Returns the page, or throws kInvalidArgument if the query asks for what is not there.
  using Render = std::function<std::string(const Query&)>;

  // `host` is the name or address that the proxy listens on. An empty token gives a random one.
  Dashboard(std::string host, std::string token, Render render);

  static bool has_route(std::string_view route);
  std::string target() const;

  HttpReply answer(const HttpRequest& request);

 private:
  bool is_own_host(const std::string& authority) const;

  std::string host_;
  std::string token_;
  Render render_;
  std::mutex mutex_;  // One page is made at a time, which bounds the memory for them.
};

}  // namespace kvtrie
