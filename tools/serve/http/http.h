#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

// This is as much plain HTTP as a proxy needs: `HttpServer` takes clients' requests, and
// `send_request` makes requests of the upstream server. Both use the same request and reply types,
// so passing a request on is one call. Only http.cpp includes cpp-httplib, and nothing here knows
// about llama-server.
//
// Bodies and end-to-end headers pass through unchanged. Headers that concern one connection are
// dropped on the way in, and added on the way out. A request's body is read whole, and a reply of
// unknown length is streamed piece by piece. Cancellation travels with a request, as `Abandoned`:
// when a client hangs up, the upstream connection is closed too, which stops the work there.

namespace kvtrie {

using HttpHeaders = std::vector<std::pair<std::string, std::string>>;
// Returns true once nobody waits for a result any more. It is polled often, on any thread.
using Abandoned = std::function<bool()>;

constexpr int kHttpOk = 200;

// Compares the names of two headers, ignoring case.
bool is_same_header(std::string_view a, std::string_view b);

struct HttpRequest {
  std::string method;
  std::string target;  // This is the path with the query, as it was sent.
  HttpHeaders headers;
  std::string body;
  Abandoned is_abandoned;

  std::string_view path() const { return std::string_view(target).substr(0, target.find('?')); }
};

struct HttpReply {
  int status = 0;
  HttpHeaders headers;
  std::string body;
  // This is set if the body is streamed. It returns the next piece, and at the end an empty one. It
  // throws if the reply breaks off.
  std::function<std::string()> next;
};

struct HttpAddress {
  std::string host;
  int port = 0;
  std::string prefix;  // Every route begins with this.

  // Throws unless `url` is an http URL. A closing /v1 is no part of the prefix.
  static HttpAddress parse(const std::string& url);
  std::string url() const;
};

// Sends a request on a connection of its own, and follows no redirect. Throws kInterrupted if the
// request is abandoned, and kIo if no reply comes.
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
  // Begins to serve, and returns. The handler is called on each connection's own thread.
  void start(const Handler& handler);
  // Abandons the requests in progress, and waits for their handlers.
  void stop();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kvtrie
