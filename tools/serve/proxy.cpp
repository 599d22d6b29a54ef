#include "tools/serve/proxy.h"

#include <nlohmann/json.hpp>

#include "format/os/resources.h"
#include "tools/http/read_ahead.h"
#include "tools/serve/llama/server_guards.h"
#include "tools/serve/llama/slot_request.h"
#include "tools/serve/slot_lease.h"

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
HttpReply server_error(int status, const std::string& message) {
  const char* const type = status == kHttpUnavailable ? "unavailable_error"
                           : status == kHttpForbidden ? "permission_error"
                                                      : "invalid_request_error";
  const nlohmann::json error{{"code", status}, {"message", message}, {"type", type}};
  return {.status = status,
          .headers = {{"Content-Type", "application/json; charset=utf-8"}},
          .body = nlohmann::json{{"error", error}}.dump(-1, ' ', false,
                                                        nlohmann::json::error_handler_t::replace)};
}

HttpReply error_reply(int status, std::string_view why) {
  return server_error(status, fmt::format("kvtrie: {}", why));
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

// Returns the properties of a router's model once it has loaded, or nothing if it is not running.
std::optional<ServerProps> props_when_loaded(const LlamaClient& client, bool is_loading) {
  // The router logs an error for each question that it cannot pass on.
  HttpReply reply = is_loading ? HttpReply{.status = kHttpUnavailable} : client.ask_for_props();
  if (reply.status != kHttpOk && reply.status != kHttpBadRequest) reply = client.wait_for_model();
  return reply.status == kHttpOk ? std::optional(client.read_props(reply)) : std::nullopt;
}

}  // namespace

Proxy::Proxy(ProxyOptions options, Stations& stations, const SlotStore& store)
    : options_(std::move(options)),
      stations_(stations),
      store_(store),
      counters_(store.counters),
      budget_(std::min(kMostClientBytes,
                       std::min(available_memory(), allocatable_memory()) / kClientPart)) {}

void Proxy::attach(const Abandoned& is_stopping) {
  const std::unique_ptr<Proxy, void (*)(Proxy*)> at_end(
      this, [](Proxy* proxy) { proxy->is_attached_ = true; });
  try {
    check_server({}, LlamaClient(options_.upstream).until(is_stopping));
    if (is_router_)
      return counters_.note("the server is a router, so each model is cached once it is asked for");
    const Stations::Visit station = stations_.visit_lone_server(is_stopping);
    station->executor().post(station->backend().attach(is_stopping));
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kIo) throw;
    counters_.note(fmt::format(
        "caching begins with the first request that the server accepts; for now {}", error.what()));
  }
}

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
  if (options_.dashboard != nullptr && Dashboard::has_route(route))
    return options_.dashboard->answer(request);
  // Launchers wait for the end of these very words.
  if (!is_attached_) return server_error(kHttpUnavailable, "Loading model");
  present_as_direct(request, options_.upstream);
  if (route == "/metrics" && request.method == "GET" && !(is_router_ && request.parameter("model")))
    return metrics(request);
  if (exposes_tools(request, route)) {
    return error_reply(
        kHttpForbidden,
        "the server has no API key, so its tools are not offered to the network; give it "
        "--api-key, or give kvtrie --allow-unauthenticated-tools");
  }
  const LlamaClient client =
      LlamaClient(options_.upstream, request.headers).until(request.is_abandoned);
  const Clock::time_point start = Clock::now();
  const bool takes_slot = concerns_slots(request, route);
  const bool is_large = request.most_body_bytes > kSmallBodyBytes;
  ServerCheck check = takes_slot || is_large || must_check_server(request, route)
                          ? check_server(request, client)
                          : ServerCheck();
  if (check.refusal && (takes_slot || is_large)) return std::move(*check.refusal);
  if (const int status = read_body(); status != kHttpOk) {
    counters_.add(Counter::kRefusals, 1);
    return refuse_body(status);
  }
  if (!is_router_ && !takes_slot) return send_request(options_.upstream, request);
  if (!is_router_) {
    const Stations::Visit station = stations_.visit_lone_server(request.is_abandoned);
    // The server may have been restarted while the request waited.
    if (station->opened_at() > start) check = check_server(request, client);
    if (!is_router_) return answer_in_slot(request, route, station, client, check.props);
  }
  return answer_for_router(request, route, client, check.props);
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

Proxy::ServerCheck Proxy::check_server(const HttpRequest& request, const LlamaClient& client) try {
  const Clock::time_point start = Clock::now();
  HttpReply reply = client.ask_for_props();
  if (reply.status == kHttpOk || reply.status == kHttpUnauthorized)
    keys_.record(request, reply.status == kHttpOk);
  if (is_refused(reply)) return {.refusal = std::move(reply)};
  const ServerProps props = client.read_props(reply);
  is_router_ = props.is_router;
  if (props.is_sleeping) {
    stations_.report_sleep({.seen_at = start});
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

HttpReply Proxy::pass_on(HttpRequest& request, std::string_view route) {
  if (options_.isolates_keys && concerns_slots(request, route))
    return error_reply(kHttpUnavailable,
                       "this client cannot be kept apart from others unless its body is JSON, and "
                       "names a model that is running");
  return route == "/metrics" ? metrics(request) : send_request(options_.upstream, request);
}

HttpReply Proxy::answer_for_router(HttpRequest& request, std::string_view route,
                                   const LlamaClient& router, std::optional<ServerProps> props) {
  const bool manages = manages_models(request, route);
  const std::string model = model_named_by(request);
  const bool takes_slot = concerns_slots(request, route);
  if (!manages && model.empty() && !takes_slot) return send_request(options_.upstream, request);
  if (!props) {
    ServerCheck check = check_server(request, router);
    if (check.refusal) return std::move(*check.refusal);
    props = check.props;
  }
  // A form names its model too, so the router may load any for it.
  if (manages || model.empty()) {
    if (props) stations_.save_all(request.is_abandoned);
    if (!manages) stations_.note_untracked_request();
    HttpReply reply = pass_on(request, route);
    stations_.doubt_models();
    return reply;
  }

  const std::optional<std::string> autoload = request.parameter("autoload");
  const Stations::Routing routing{.router = router,
                                  .most_models = props ? props->most_models : 1,
                                  .may_load = autoload ? autoload == "true" || autoload == "1"
                                                       : !props || props->loads_on_demand};
  // A model may have ended, or been unloaded by another client, since the router was last asked.
  for (const bool is_last : {false, true}) {
    const Clock::time_point asked_at = Clock::now();
    const Stations::Visit station = stations_.visit(model, routing, request.is_abandoned);
    if (!station) return pass_on(request, route);
    const LlamaClient client = router.for_model(station->model());
    const Clock::time_point start = Clock::now();
    std::optional<ServerProps> own =
        routing.may_load ? props_when_loaded(client, station->opened_at() > asked_at)
                         : std::nullopt;
    if (!own) {
      stations_.doubt_models();
      if (routing.may_load && !is_last) continue;
      const HttpReply reply = routing.may_load ? client.wait_for_model() : client.ask_for_props();
      if (reply.status != kHttpOk) break;
      own = client.read_props(reply);
    }
    if (own->is_sleeping) station->executor().post(Slept{.seen_at = start});
    if (!takes_slot) return pass_on(request, route);
    return answer_in_slot(request, route, station, client, own);
  }
  return pass_on(request, route);
}

HttpReply Proxy::answer_in_slot(HttpRequest& request, std::string_view route,
                                const Stations::Visit& station, const LlamaClient& client,
                                const std::optional<ServerProps>& props) {
  const Clock::time_point start = Clock::now();
  const int64_t arrived_ns = now_ns();
  Arrived arrival;
  try {
    // Nothing is parsed for a client until the server has accepted it on some route.
    if (!props) client.tokenize(R"("")");
    SlotRequest read = read_slot_request(route, request,
                                         {.client = client,
                                          .props = props.value_or(ServerProps()),
                                          .media = station->media(),
                                          .budget = budget_});
    if (options_.isolates_keys) read.key_tag = key_tag_of(request);
    arrival.request = std::make_shared<const SlotRequest>(std::move(read));
    if (props) arrival.signature = station->backend().signature_of(*props, client);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kInterrupted) throw;
    // The server is away or does not accept this client, and gives its own answer if it can.
    counters_.note(fmt::format("{}: passed on as it is, since {}", route, error.what()));
    station->backend().note_untracked_request();
    return pass_on(request, route);
  }
  station->backend().use_credentials_of(client);
  arrival.queueing_time = std::min(2 * (Clock::now() - start) + kQueueingMargin, kLongestQueueing);

  Executor& executor = station->executor();
  const std::shared_ptr<const SlotRequest> slot_request = arrival.request;
  const Dispatch dispatch = executor.admit(std::move(arrival), request.is_abandoned);
  std::shared_ptr<SlotLease> lease;
  try {
    if (dispatch.is_refused)
      fail(ErrorKind::kUnsupported,
           "this client cannot be kept apart from others; the log says why");
    if (!slot_request->may_be_stored) station->backend().note_private_request();
    lease = std::make_shared<SlotLease>(SlotLease::Terms{.station = station,
                                                         .request = slot_request,
                                                         .dispatch = dispatch,
                                                         .route = std::string(route),
                                                         .arrived_ns = arrived_ns},
                                        store_);
  } catch (const std::exception&) {
    executor.post(Finished{.id = dispatch.id, .was_sent = false});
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
    reply = {.status = kHttpUnavailable};
  }
  if (is_refused(reply)) return reply;
  // A server checks no key while it is away or loading.
  if (reply.status != kHttpUnavailable) keys_.record(request, true);
  if (reply.status == kHttpUnavailable && !keys_.would_accept(request))
    return error_reply(kHttpUnauthorized,
                       "the server is away, and has not accepted this key before");
  if (reply.status != kHttpOk || reply.next)
    reply = {.status = kHttpOk, .headers = {{"Content-Type", "text/plain; version=0.0.4"}}};
  reply.body += counters_.exposition(options_.isolates_keys);
  return reply;
}

}  // namespace kvtrie
