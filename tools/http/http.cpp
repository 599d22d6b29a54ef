#include "tools/http/http.h"

#include "format/os/socket.h"

// httplib 0.43 percent-decodes the values of headers, which would change a key on its way through.
// Its parser finds this before the function of that name in the outer namespace.
namespace httplib::detail {
[[maybe_unused]] static std::string decode_path_component(const std::string& value) {
  return value;
}
}  // namespace httplib::detail

// On macOS and Windows, httplib stops listening for good if a client leaves before it is accepted.
// It finds these before the system's functions of the same names.
namespace httplib {
[[maybe_unused]] static int accept(int listener, auto... /*unused*/) {
  return static_cast<int>(kvtrie::accept_connection(listener));
}
// NOLINTNEXTLINE(readability-identifier-naming)
[[maybe_unused]] static uintptr_t WSAAccept(uintptr_t listener, auto... /*unused*/) {
  return static_cast<uintptr_t>(
      kvtrie::accept_connection(static_cast<kvtrie::SocketHandle>(listener)));
}
}  // namespace httplib

#define CPPHTTPLIB_LISTEN_BACKLOG 512
#include <httplib.h>

#include <algorithm>
#include <array>
#include <set>
#include <stop_token>
#include <thread>

#include "codec/error.h"
#include "tools/http/connection_refuser.h"
#include "tools/http/task_threads.h"

namespace kvtrie {
namespace {

using namespace std::chrono_literals;

// A request that is abandoned is cancelled upstream within about the time of one generated token.
constexpr auto kWatchInterval = 20ms;
// The upstream is on this machine, so it accepts a connection at once or not at all.
constexpr auto kConnectTimeout = 5s;
// A client may pause for this long while it sends a request or reads a reply, as llama-server's
// may.
constexpr auto kTransferTimeout = 10min;
// A body is also copied once, as it is sent on.
constexpr uint64_t kCopiesOfBody = 2;
// A handler may add this much to a body without moving it.
constexpr size_t kSpareBodyBytes = 64;
// This is the size of httplib's own receive buffer.
constexpr size_t kPieceBytes = size_t{16} << 10;

// These headers concern one connection (RFC 9110, section 7.6.1) or the framing of one message, so
// a proxy does not pass them on.
constexpr std::array kConnectionHeaders{
    "Connection", "Content-Length",    "Expect", "Keep-Alive", "Proxy-Authorization",
    "TE",         "Transfer-Encoding", "Upgrade"};

HttpHeaders end_to_end(const httplib::Headers& headers) {
  HttpHeaders kept;
  for (const auto& header : headers) {
    const auto is_it = [&](const char* name) { return is_same_header(header.first, name); };
    if (std::ranges::none_of(kConnectionHeaders, is_it)) kept.emplace_back(header);
  }
  return kept;
}

// An exchange is one request to another server and its reply. If the request is abandoned, its
// socket is shut down, which ends a blocked read here and cancels the work there.
class Exchange {
 public:
  Exchange(const HttpAddress& address, const HttpRequest& request)
      : url_(address.url()), client_(address.host, address.port) {
    client_.set_tcp_nodelay(true);
    client_.set_connection_timeout(kConnectTimeout);
    client_.set_write_timeout(request.timeout);
    client_.set_read_timeout(request.timeout);
    client_.set_payload_max_length(SIZE_MAX);
    client_.set_socket_options(
        [this, is_watched = request.is_abandoned != nullptr](socket_t socket) {
          prepare_to_connect(socket);
          const std::scoped_lock lock(mutex_);
          if (is_watched) breaker_.attach(socket);
        });
    if (request.is_abandoned) watch(request.is_abandoned);
    httplib::Headers headers(request.headers.begin(), request.headers.end());
    headers.emplace("Connection", "close");
    if (!request.body.empty() || request.method == "POST")
      headers.emplace("Content-Length", std::to_string(request.body.size()));
    stream_ = client_.open_stream(request.method, request.target, {}, headers, request.body);
    if (!stream_.is_valid()) refuse(stream_.error);
  }

  const httplib::Response& response() const { return *stream_.response; }

  std::string next() {
    std::array<char, kPieceBytes> piece;
    const auto size = stream_.read(piece.data(), piece.size());
    if (size < 0 || (size == 0 && stream_.has_read_error())) refuse(httplib::Error::Read);
    return {piece.data(), static_cast<size_t>(size)};
  }

 private:
  void watch(const Abandoned& is_abandoned) {
    watcher_ = std::jthread([this, is_abandoned](const std::stop_token& stop) {
      std::condition_variable_any never;
      std::unique_lock lock(mutex_);
      while (!never.wait_for(lock, stop, kWatchInterval, [&] { return stop.stop_requested(); })) {
        if (!is_abandoned()) continue;
        abandoned_ = true;
        breaker_.shut_down();
      }
    });
  }

  [[noreturn]] void refuse(httplib::Error error) const {
    if (abandoned_) fail(ErrorKind::kInterrupted, "the request was abandoned");
    fail(ErrorKind::kIo, "{} {}", url_,
         error == httplib::Error::Read || error == httplib::Error::Write
             ? "broke the connection, or fell silent"
             : "does not answer");
  }

  std::string url_;
  httplib::Client client_;
  httplib::ClientImpl::StreamHandle stream_;
  std::mutex mutex_;
  ConnectionBreaker breaker_;
  std::atomic<bool> abandoned_ = false;
  std::jthread watcher_;
};

// Does what HttpServer::ReadBody says. The body's memory is claimed before it is taken.
int read_body(const httplib::Request& from, const httplib::ContentReader& reader,
              MemoryBudget& budget, MemoryBudget::Claim& claim, std::string& body) {
  const uint64_t declared = from.get_header_value_u64("Content-Length");
  if (declared > kMaxBodyBytes) return kHttpTooLarge;
  if (!budget.try_claim(kCopiesOfBody * declared)) return kHttpUnavailable;
  // The memory is claimed only as the bytes come, so an upload that stalls holds little.
  const auto make_room = [&](uint64_t size) {
    if (size > kMaxBodyBytes) return kHttpTooLarge;
    if (size + kSpareBodyBytes <= body.capacity()) return kHttpOk;
    size = std::clamp<uint64_t>(2 * body.size(), size,
                                std::max(size, declared != 0 ? declared : kMaxBodyBytes));
    MemoryBudget::Claim larger = budget.try_claim(kCopiesOfBody * size);
    if (!larger) return kHttpUnavailable;
    body.reserve(size + kSpareBodyBytes);
    claim = std::move(larger);
    return kHttpOk;
  };
  int status = kHttpOk;
  // httplib would take a form apart or refuse an encoding, and a proxy wants the bytes.
  auto& headers = const_cast<httplib::Headers&>(from.headers);
  headers.erase("Content-Type");
  headers.erase("Content-Encoding");
  // The rest of a body that is refused on the way is still read, so that the next request is found.
  const bool is_whole = reader([&](const char* data, size_t size) {
    if (status == kHttpOk) status = make_room(body.size() + size);
    if (status == kHttpOk) body.append(data, size);
    return true;
  });
  return is_whole || status != kHttpOk               ? status
         : body.size() + kPieceBytes > kMaxBodyBytes ? kHttpTooLarge
                                                     : kHttpBadRequest;
}

// This gives each connection a thread, as far as the limit and the system allow, and turns the
// others away. httplib's own pool would queue them, and ends the process if a thread cannot be
// started.
class LimitedServer final : public httplib::Server {
 public:
  LimitedServer() {
    new_task_queue = [] { return new InlineQueue(); };
  }

  void limit(HttpServer::Limits limits) {
    limits_ = std::move(limits);
    std::string reply = fmt::format(
        "HTTP/1.1 {} {}\r\nConnection: close\r\nContent-Length: {}\r\n", limits_.refusal.status,
        httplib::status_message(limits_.refusal.status), limits_.refusal.body.size());
    for (const auto& [name, value] : limits_.refusal.headers)
      reply += fmt::format("{}: {}\r\n", name, value);
    refuser_.emplace(reply + "\r\n" + limits_.refusal.body);
  }

  // Breaks the connections, also those whose clients have stalled, and waits for their threads.
  void end_connections() {
    {
      const std::scoped_lock lock(mutex_);
      for (const socket_t socket : sockets_) break_connection(socket);
    }
    threads_.join();
  }

 private:
  struct InlineQueue : httplib::TaskQueue {
    bool enqueue(std::function<void()> task) override {
      task();
      return true;
    }
    void shutdown() override {}
  };

  bool process_and_close_socket(socket_t socket) override {
    try {
      {
        const std::scoped_lock lock(mutex_);
        sockets_.insert(socket);
      }
      if (threads_.start([this, socket] { serve(socket); }, limits_.connections)) return true;
      forget(socket);
      limits_.on_refusal();
      refuser_->turn_away(socket);
    } catch (const std::bad_alloc&) {
      forget(socket);
      httplib::detail::close_socket(socket);
    }
    return false;
  }

  void forget(socket_t socket) {
    const std::scoped_lock lock(mutex_);
    sockets_.erase(socket);
  }

  void serve(socket_t socket) {
    try {
      std::string address;
      int port = 0;
      httplib::detail::get_local_ip_and_port(socket, address, port);
      // Every request gets one handler, so its path is kept from httplib's recursive patterns.
      const auto hide_path = [](httplib::Request& request) {
        request.params = {{"path", std::exchange(request.path, "/")}};
      };
      httplib::detail::process_server_socket(
          svr_sock_, socket, keep_alive_max_count_, keep_alive_timeout_sec_, read_timeout_sec_, 0,
          write_timeout_sec_, 0, [&](httplib::Stream& stream, bool closes, bool& is_closed) {
            return process_request(stream, {}, 0, address, port, closes, is_closed, hide_path);
          });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // Memory has run out, which costs this connection alone.
    }
    forget(socket);
    httplib::detail::shutdown_socket(socket);
    httplib::detail::close_socket(socket);
  }

  HttpServer::Limits limits_;
  std::optional<ConnectionRefuser> refuser_;
  std::mutex mutex_;
  std::set<socket_t> sockets_;
  TaskThreads threads_;
};

void write_reply(HttpReply reply, httplib::Response& to) {
  to.status = reply.status;
  to.body = std::move(reply.body);
  if (reply.next) {
    to.set_chunked_content_provider(
        "", [next = std::move(reply.next)](size_t, httplib::DataSink& sink) {
          try {
            const std::string piece = next();
            if (!piece.empty()) return sink.write(piece.data(), piece.size());
            sink.done();
            return true;
          } catch (const std::exception&) {
            return false;  // Without a closing chunk, the client sees that the reply broke off.
          }
        });
  }
  to.headers = httplib::Headers(reply.headers.begin(), reply.headers.end());
}

}  // namespace

bool is_same_header(std::string_view a, std::string_view b) {
  const auto lower = [](char c) { return std::tolower(static_cast<unsigned char>(c)); };
  return std::ranges::equal(a, b, {}, lower, lower);
}

std::optional<std::string> HttpRequest::header(std::string_view name) const {
  for (const auto& [key, value] : headers) {
    if (is_same_header(key, name)) return value;
  }
  return std::nullopt;
}

std::optional<std::string> HttpRequest::parameter(const std::string& name) const {
  httplib::Params parameters;
  if (const size_t mark = target.find('?'); mark != std::string::npos)
    httplib::detail::parse_query_text(target.substr(mark + 1), parameters);
  const auto found = parameters.find(name);
  return found != parameters.end() ? std::optional(found->second) : std::nullopt;
}

std::string encode_for_query(const std::string& text) {
  return httplib::encode_query_component(text, false);
}

HttpAddress HttpAddress::parse(const std::string& url) {
  const std::regex form(
      R"((?:http://)?(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::(\d{1,5}))?((?:/[\w.~-]+)*?)(?:/v1)?/*)",
      std::regex::icase);
  std::smatch parts;
  const bool matches = std::regex_match(url, parts, form);
  const int port = matches && parts[3].matched ? std::stoi(parts[3]) : 80;
  if (!matches || port == 0 || port > UINT16_MAX) {
    fail(ErrorKind::kInvalidArgument,
         "'{}' is no plain http URL; give one such as http://127.0.0.1:8080", url);
  }
  return {.host = parts[parts[1].matched ? 1 : 2], .port = port, .prefix = parts[4]};
}

std::string HttpAddress::url() const {
  const bool is_v6 = host.find(':') != std::string::npos;
  return fmt::format("http://{}:{}{}", is_v6 ? "[" + host + "]" : host, port, prefix);
}

HttpReply send_request(const HttpAddress& address, const HttpRequest& request) {
  const auto exchange = std::make_shared<Exchange>(address, request);
  const httplib::Response& response = exchange->response();
  HttpReply reply{.status = response.status, .headers = end_to_end(response.headers)};
  if (request.method == "HEAD" || reply.status == httplib::NoContent_204 ||
      reply.status == httplib::NotModified_304) {
    if (response.has_header("Content-Length"))
      reply.headers.emplace_back("Content-Length", response.get_header_value("Content-Length"));
  } else if (response.has_header("Content-Length")) {
    for (std::string piece; !(piece = exchange->next()).empty();) reply.body += piece;
  } else {
    reply.next = [exchange] { return exchange->next(); };
  }
  return reply;
}

struct HttpServer::State {
  LimitedServer server;
  int port = 0;
  std::atomic<bool> stopping = false;
  std::jthread listener;
};

HttpServer::HttpServer(const std::string& host, int port) : state_(std::make_unique<State>()) {
  httplib::Server& server = state_->server;
  server.set_tcp_nodelay(true);
  server.set_read_timeout(kTransferTimeout);
  server.set_write_timeout(kTransferTimeout);
  server.set_payload_max_length(kMaxBodyBytes);
  // httplib's default, SO_REUSEPORT, would silently share the port with another server.
  server.set_socket_options(allow_address_reuse);
  errno = 0;
  state_->port = port == 0                         ? server.bind_to_any_port(host)
                 : server.bind_to_port(host, port) ? port
                                                   : -1;
  if (state_->port < 0) {
    const std::errc cause = bind_failure(host, port);
    fail(ErrorKind::kIo, Remedy::kChooseAddress, "cannot listen on {}, port {}: {}", host, port,
         cause == std::errc::address_in_use      ? "it is in use"
         : cause == std::errc::permission_denied ? "permission denied"
                                                 : "that is no address of this machine");
  }
}

HttpServer::~HttpServer() { stop(); }

int HttpServer::port() const { return state_->port; }

void HttpServer::start(const Handler& handler, Limits limits) {
  const auto serve = [this, handler, bodies = limits.bodies](const httplib::Request& from,
                                                             httplib::Response& to,
                                                             const httplib::ContentReader* reader) {
    MemoryBudget::Claim claim;
    HttpRequest request{
        .method = from.method,
        .target = from.target,
        .headers = end_to_end(from.headers),
        .is_abandoned =
            [this, closed = from.is_connection_closed] { return state_->stopping || closed(); },
        .path = from.get_param_value("path"),
        .local_address = from.local_addr,
        .most_body_bytes = from.has_header("Transfer-Encoding")
                               ? kMaxBodyBytes
                               : from.get_header_value_u64("Content-Length")};
    const_cast<httplib::Ranges&>(from.ranges).clear();  // The upstream applies them.
    const ReadBody read = [&] {
      return reader != nullptr ? read_body(from, *reader, *bodies, claim, request.body) : kHttpOk;
    };
    write_reply(handler(request, read), to);
  };
  state_->server.limit(std::move(limits));
  const httplib::Server::Handler plain = [serve](const auto& from, auto& to) {
    serve(from, to, nullptr);
  };
  const httplib::Server::HandlerWithContentReader with_body =
      [serve](const auto& from, auto& to, const auto& reader) { serve(from, to, &reader); };
  httplib::Server& server = state_->server;
  const std::string any = "/";
  server.Get(any, plain).Options(any, plain).Delete(any, plain).Post(any, plain);
  server.Post(any, with_body).Put(any, with_body).Patch(any, with_body).Delete(any, with_body);
  state_->listener = std::jthread([&server] { server.listen_after_bind(); });
  server.wait_until_ready();
}

void HttpServer::stop() {
  state_->stopping = true;
  if (!state_->listener.joinable()) return;
  state_->server.stop();
  state_->listener.join();
  state_->server.end_connections();
}

}  // namespace kvtrie
