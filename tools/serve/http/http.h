#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace kvtrie {

// Plain HTTP, as much as a proxy needs. This is the only code that includes cpp-httplib. Headers
// that concern one connection are left out on the way in, and added on the way out.

using HttpHeaders = std::vector<std::pair<std::string, std::string>>;
// Whether nobody waits for a result any more. It is asked every few milliseconds, on any thread.
using Abandoned = std::function<bool()>;

constexpr int kHttpOk = 200;

bool is_same_header(std::string_view a, std::string_view b);

struct HttpRequest {
  std::string method;
  std::string target;  // with the query, as it was sent
  HttpHeaders headers;
  std::string body;
  Abandoned is_abandoned;

  std::string_view path() const { return std::string_view(target).substr(0, target.find('?')); }
};

struct HttpReply {
  int status = 0;
  HttpHeaders headers;
  std::string body;
  // Set if the body is streamed: its next piece, and at the end nothing. Throws if it breaks off.
  std::function<std::string()> next;
};

struct HttpAddress {
  std::string host;
  int port = 0;
  std::string prefix;  // of every route

  // Throws unless it is an http URL. A closing /v1 is no part of the prefix.
  static HttpAddress parse(const std::string& url);
  std::string url() const;
};

// Follows no redirect. Throws kInterrupted if the request is abandoned, and kIo if no reply comes.
HttpReply send_request(const HttpAddress& address, const HttpRequest& request);

class HttpServer {
 public:
  using Handler = std::function<HttpReply(HttpRequest)>;

  // Claims the port, or a free one for 0. Throws if it cannot.
  HttpServer(const std::string& host, int port);
  ~HttpServer();
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;

  int port() const;
  // The handler runs on a thread for each connection.
  void start(const Handler& handler);
  // Abandons the requests in progress, and waits for their handlers.
  void stop();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kvtrie
