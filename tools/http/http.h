#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tools/http/memory_budget.h"

// This is as much plain HTTP as a proxy needs: `HttpServer` takes clients' requests, and
// `send_request` makes requests of the upstream server. Both use the same request and reply types,
// so passing a request on is one call. Only http.cpp includes cpp-httplib, and nothing here knows
// about llama-server.
//
// Bodies and end-to-end headers pass through unchanged. Headers that concern one connection are
// dropped on the way in, and added on the way out. A request's body is read whole, if the handler
// asks for it, and a reply of unknown length is streamed piece by piece. Cancellation travels with
// a request, as `Abandoned`: when a client hangs up, the upstream connection is closed too, which
// stops the work there.

namespace kvtrie {

using HttpHeaders = std::vector<std::pair<std::string, std::string>>;
// Returns true once nobody waits for a result any more. It is polled often, on any thread.
using Abandoned = std::function<bool()>;

// Returns the next piece of a streamed body, and at the end an empty one. It throws if the body
// breaks off.
using NextPiece = std::function<std::string()>;

constexpr int kHttpOk = 200;
constexpr int kHttpBadRequest = 400;
constexpr int kHttpUnauthorized = 401;
constexpr int kHttpForbidden = 403;
constexpr int kHttpNotFound = 404;
constexpr int kHttpMethodNotAllowed = 405;
constexpr int kHttpTooLarge = 413;
constexpr int kHttpUnavailable = 503;

// llama-server allows bodies of this size.
constexpr uint64_t kMaxBodyBytes = uint64_t{100} << 20;

// Compares the names of two headers, ignoring case.
bool is_same_header(std::string_view a, std::string_view b);

// Returns the text as it is written in a query.
std::string encode_for_query(const std::string& text);

struct HttpRequest {
  std::string method;
  std::string target;  // This is the path with the query, as it was sent.
  HttpHeaders headers;
  std::string body;
  Abandoned is_abandoned;
  // The other side may be silent for this long. By default the proxy is never the first to give up,
  // as a long prompt on a CPU takes hours before its reply begins.
  std::chrono::seconds timeout = std::chrono::hours(24);

  // A request that has been received also has these.
  std::string path;  // This has no query, and its escapes are decoded.
  std::string local_address;
  // This is the length that it declares, or the most that is allowed if it sends its body in
  // chunks.
  uint64_t most_body_bytes = 0;

  std::optional<std::string> header(std::string_view name) const;
  // Returns the decoded value of a parameter in the target's query.
  std::optional<std::string> parameter(const std::string& name) const;
};

struct HttpReply {
  int status = 0;
  HttpHeaders headers;
  std::string body;
  NextPiece next;  // This is set if the body is streamed.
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
  // Reads the request's body into it. Returns kHttpOk, or the status to refuse the request with.
  using ReadBody = std::function<int()>;
  using Handler = std::function<HttpReply(HttpRequest&, const ReadBody&)>;
  struct Limits {
    size_t connections = 0;
    // A connection that is past the limit gets this reply.
    HttpReply refusal;
    std::function<void()> on_refusal;
    MemoryBudget* bodies = nullptr;
  };

  // Claims the port, or a free one for 0. Throws if it cannot.
  HttpServer(const std::string& host, int port);
  ~HttpServer();
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;

  int port() const;
  // Begins to serve, and returns. The handler is called on each connection's own thread.
  void start(const Handler& handler, Limits limits);
  // Abandons the requests in progress, and waits for their handlers.
  void stop();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kvtrie
