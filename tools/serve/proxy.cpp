#include "tools/serve/proxy.h"

#include <nlohmann/json.hpp>

#include "format/os/resources.h"
#include "tools/http/read_ahead.h"
#include "tools/serve/llama/reply_scanner.h"
#include "tools/serve/llama/server_guards.h"
#include "tools/serve/llama/slot_request.h"

namespace kvtrie {
namespace {

using namespace std::chrono_literals;

// Clients may make the proxy use this much memory, or this part of what it has if that is less. The
// rest is for coding, and for the threads.
constexpr uint64_t kMostClientBytes = uint64_t{2} << 30;
constexpr uint64_t kClientPart = 3;
// A connection has up to three threads, each with a stack of 1 MiB, and three descriptors.
constexpr uint64_t kMostConnections = 1024;
constexpr uint64_t kConnectionBytes = uint64_t{3} << 20;
constexpr uint64_t kConnectionDescriptors = 3;
// These are kept for the archive, the slot files and the connections that are turned away.
constexpr uint64_t kOwnDescriptors = 192;
constexpr uint64_t kFewestConnections = 4;
// A smaller body is read before its key is checked, unless it is for a slot.
constexpr uint64_t kSmallBodyBytes = 64 << 10;
// The server is taken to queue a request within twice the time that tokenizing it took, plus this.
constexpr auto kQueueingMargin = 30ms;
// Tokenizing takes longer only if it has had to wake the server.
constexpr Clock::duration kLongestQueueing = 1s;
// --sleep-idle-seconds counts whole seconds, so a server cannot have slept in a shorter pause.
constexpr auto kShortestSleep = 900ms;
// The server's metrics may wait for a batch, and Prometheus gives up after ten seconds.
constexpr auto kMetricsTimeout = 3s;

// Clients know the status 503 from a server that is loading, and try again.
HttpReply error_reply(int status, std::string_view why) {
  const char* const type = status == kHttpUnavailable ? "unavailable_error"
                           : status == kHttpForbidden ? "permission_error"
                                                      : "invalid_request_error";
  const nlohmann::json error{
      {"code", status}, {"message", fmt::format("kvtrie: {}", why)}, {"type", type}};
  return {.status = status,
          .headers = {{"Content-Type", "application/json; charset=utf-8"}},
          .body = nlohmann::json{{"error", error}}.dump(-1, ' ', false,
                                                        nlohmann::json::error_handler_t::replace)};
}

HttpReply refuse_body(int status) {
  if (status == kHttpTooLarge)
    return error_reply(status, fmt::format("a body may have at most {} bytes", kMaxBodyBytes));
  return error_reply(status, status == kHttpUnavailable
                                 ? "there is too little memory for this body now"
                                 : "the body could not be read");
}

bool is_refused(const HttpReply& reply) {
  return reply.status == kHttpUnauthorized || reply.status == kHttpForbidden;
}

}  // namespace

// A lease holds an admitted request's slot until the reply ends, in whichever way. It then logs the
// request and gives the slot back.
class Proxy::SlotLease {
 public:
  SlotLease(Proxy& proxy, Dispatch dispatch, size_t tokens, std::string_view route)
      : proxy_(proxy), dispatch_(std::move(dispatch)), tokens_(tokens), route_(route) {}
  ~SlotLease() {
    try {
      end(scanner_.has_ended() ? kHttpOk : 0);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // Memory has run out, and there is nobody left to tell.
    }
  }
  SlotLease(const SlotLease&) = delete;
  SlotLease& operator=(const SlotLease&) = delete;

  // The slot is given back before a client sees the last event, at which it may send its next turn.
  void scan(std::string_view piece, int status) {
    scanner_.scan(piece);
    if (piece.empty() || (tokens_ != 0 && scanner_.has_ended())) end(status);
  }

  // `status` is 0 if the reply broke off.
  void end(int status) {
    if (std::exchange(has_ended_, true)) return;
    const ReplyCounts& counts = scanner_.counts();
    proxy_.executor_.post(Finished{.id = dispatch_.id, .status = status, .counts = counts});
    std::string line =
        fmt::format("{} {}: ", route_, status != 0 ? std::to_string(status) : "broken off");
    if (dispatch_.slot) line += fmt::format("slot {}, ", *dispatch_.slot);
    line += tokens_ != 0 ? fmt::format("{} tokens", tokens_) : "not cached";
    const std::optional<Restored>& restored = dispatch_.restored;
    line += restored ? fmt::format(", restored {} from '{}' in {:.2f} s", restored->tokens,
                                   restored->session, restored->seconds)
                     : ", restored 0";
    if (counts.reused_tokens) line += fmt::format(", reused {}", *counts.reused_tokens);
    Counters& counters = proxy_.counters_;
    counters.add(Counter::kRequests, 1);
    counters.add(Counter::kPromptTokens, tokens_);
    counters.add(Counter::kReusedTokens, tokens_ != 0 ? counts.reused_tokens.value_or(0) : 0);
    counters.note(line);
  }

 private:
  Proxy& proxy_;
  Dispatch dispatch_;
  size_t tokens_;
  std::string route_;
  ReplyScanner scanner_;
  bool has_ended_ = false;
};

Proxy::Proxy(ProxyOptions options, Executor& executor, LlamaBackend& backend, Counters& counters)
    : options_(std::move(options)),
      executor_(executor),
      backend_(backend),
      counters_(counters),
      budget_(std::min(kMostClientBytes,
                       std::min(available_memory(), allocatable_memory()) / kClientPart)) {}

HttpServer::Limits Proxy::limits() {
  const uint64_t descriptors = std::max(raise_open_file_limit(), kOwnDescriptors) - kOwnDescriptors;
  const uint64_t connections =
      std::clamp(std::min(descriptors / kConnectionDescriptors,
                          allocatable_memory() / kClientPart / kConnectionBytes),
                 kFewestConnections, kMostConnections);
  return {.connections = connections,
          .refusal = error_reply(kHttpUnavailable,
                                 fmt::format("there may be at most {} connections", connections)),
          .on_refusal = [this] { counters_.add(Counter::kRefusals, 1); },
          .bodies = &budget_};
}

HttpReply Proxy::answer(HttpRequest& request, const HttpServer::ReadBody& read_body) try {
  std::string_view route = request.path;
  if (route.starts_with(options_.upstream.prefix))
    route.remove_prefix(options_.upstream.prefix.size());
  present_as_direct(request, options_.upstream);
  if (request.method == "GET" && route == "/metrics") return metrics(request);
  if (exposes_tools(request, route)) {
    return error_reply(
        kHttpForbidden,
        "the server has no API key, so its tools are not offered to the network; give it "
        "--api-key, or give kvtrie --allow-unauthenticated-tools");
  }
  const LlamaClient client =
      LlamaClient(options_.upstream, request.headers).until(request.is_abandoned);
  const bool takes_slot = request.method == "POST" && concerns_slots(route);
  const bool is_large = request.most_body_bytes > kSmallBodyBytes;
  ServerCheck check = takes_slot || is_large || must_check_server(request, route)
                          ? check_server(client)
                          : ServerCheck();
  if (check.refusal && (takes_slot || is_large)) return std::move(*check.refusal);
  if (const int status = read_body(); status != kHttpOk) {
    counters_.add(Counter::kRefusals, 1);
    return refuse_body(status);
  }
  return takes_slot ? answer_in_slot(request, route, client, check.props)
                    : send_request(options_.upstream, request);
} catch (const std::bad_alloc&) {
  counters_.add(Counter::kRefusals, 1);
  return refuse_body(kHttpUnavailable);
} catch (const std::exception& error) {
  return error_reply(kHttpUnavailable, error.what());
}

bool Proxy::exposes_tools(const HttpRequest& request, std::string_view route) const {
  if (options_.allows_unauthenticated_tools || is_loopback(request.local_address) ||
      !is_tool_route(route))
    return false;
  return LlamaClient(options_.upstream).ask_for_props().status != kHttpUnauthorized;
}

// Most routes wake a server that is asleep, after which nothing would show that its slots are
// empty.
bool Proxy::must_check_server(const HttpRequest& request, std::string_view route) const {
  return request.method != "OPTIONS" && !route.ends_with("/health") && route != "/props" &&
         Clock::now() > checked_at_.load() + kShortestSleep;
}

Proxy::ServerCheck Proxy::check_server(const LlamaClient& client) try {
  const Clock::time_point start = Clock::now();
  HttpReply reply = client.ask_for_props();
  if (is_refused(reply)) return {.refusal = std::move(reply)};
  const ServerProps props = client.read_props(reply);
  if (props.is_sleeping) {
    executor_.post(Slept{.seen_at = start});
  } else {
    checked_at_ = start;
  }
  return {.props = props};
} catch (const Error& error) {
  if (error.kind() == ErrorKind::kInterrupted) throw;
  return {};
} catch (const nlohmann::json::exception&) {
  return {};
}

HttpReply Proxy::answer_in_slot(HttpRequest& request, std::string_view route,
                                const LlamaClient& client,
                                const std::optional<ServerProps>& props) {
  const Clock::time_point start = Clock::now();
  Arrived arrival;
  try {
    // Nothing is parsed for a client until the server has accepted it on some route.
    if (!props) client.tokenize(R"("")");
    std::optional<SlotRequest> read = read_slot_request(route, request, client, budget_);
    if (!read) return send_request(options_.upstream, request);
    arrival.request = std::make_shared<const SlotRequest>(std::move(*read));
    if (props) arrival.signature = backend_.signature_of(*props, client);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kInterrupted) throw;
    // The server is away or does not accept this client, and gives its own answer if it can.
    counters_.note(fmt::format("{}: passed on as it is, since {}", route, error.what()));
    return send_request(options_.upstream, request);
  }
  backend_.use_credentials_of(client);
  arrival.queueing_time = std::min(2 * (Clock::now() - start) + kQueueingMargin, kLongestQueueing);
  const size_t tokens = arrival.request->tokens.size();
  const Dispatch dispatch = executor_.admit(std::move(arrival), request.is_abandoned);
  std::shared_ptr<SlotLease> lease;
  try {
    lease = std::make_shared<SlotLease>(*this, dispatch, tokens, route);
  } catch (const std::bad_alloc&) {
    executor_.post(Finished{.id = dispatch.id, .was_sent = false});
    throw;
  }
  if (dispatch.pins) pin_to_slot(request.body, *dispatch.slot);
  const auto is_dropped = std::make_shared<std::atomic<bool>>();
  request.is_abandoned = [is_dropped, has_left = request.is_abandoned] {
    return *is_dropped || has_left();
  };
  HttpReply reply = send_request(options_.upstream, request);
  if (!reply.next) {
    lease->scan(reply.body, reply.status);
    lease->end(reply.status);
    return reply;
  }
  NextPiece scanned = [lease = std::move(lease), status = reply.status,
                       next = std::move(reply.next)] {
    std::string piece = next();
    lease->scan(piece, status);
    return piece;
  };
  reply.next = read_ahead(std::move(scanned), [is_dropped] { *is_dropped = true; }, budget_);
  return reply;
}

// The proxy's counters follow the server's own metrics, if it offers any.
HttpReply Proxy::metrics(HttpRequest& request) {
  HttpReply reply;
  try {
    request.timeout = kMetricsTimeout;
    reply = send_request(options_.upstream, request);
  } catch (const Error&) {
    reply = {};
  }
  if (is_refused(reply)) return reply;
  if (reply.status != kHttpOk || reply.next)
    reply = {.status = kHttpOk, .headers = {{"Content-Type", "text/plain; version=0.0.4"}}};
  reply.body += counters_.exposition();
  return reply;
}

}  // namespace kvtrie
