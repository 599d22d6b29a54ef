#include "tools/serve/proxy.h"

#include <nlohmann/json.hpp>

namespace kvtrie {
namespace {

constexpr int kUnauthorized = 401;
constexpr int kForbidden = 403;
// The server gives this status while it loads, so clients know to try again.
constexpr int kUnavailable = 503;

HttpReply unavailable(std::string_view why) {
  const nlohmann::json error{{"code", kUnavailable},
                             {"message", fmt::format("kvtrie: {}", why)},
                             {"type", "unavailable_error"}};
  return {.status = kUnavailable,
          .headers = {{"Content-Type", "application/json; charset=utf-8"}},
          .body = nlohmann::json{{"error", error}}.dump()};
}

}  // namespace

// A lease holds an admitted request's slot until the reply ends, in whichever way. It then logs the
// request and gives the slot back.
class Proxy::SlotLease {
 public:
  SlotLease(Proxy& proxy, std::shared_ptr<ActiveRequest> active, std::string_view route)
      : proxy_(proxy), active_(std::move(active)), route_(route) {}
  ~SlotLease() { end(active_ && active_->counts.has_ended ? kHttpOk : 0); }
  SlotLease(const SlotLease&) = delete;
  SlotLease& operator=(const SlotLease&) = delete;

  void scan(std::string_view piece) { active_->counts.scan(piece); }

  // `status` is 0 if the reply broke off.
  void end(int status) {
    if (!active_) return;
    const std::shared_ptr<ActiveRequest> active = std::move(active_);
    active->status = status;
    const size_t tokens = active->slot ? active->request.tokens.size() : 0;
    std::string line =
        fmt::format("{} {}: ", route_, status != 0 ? std::to_string(status) : "broken off");
    if (active->slot) line += fmt::format("slot {}, ", *active->slot);
    line += tokens != 0 ? fmt::format("{} tokens", tokens) : "not cached";
    line += active->restored
                ? fmt::format(", restored {} from '{}' in {:.2f} s", active->restored->tokens,
                              active->restored->name, active->restored->seconds)
                : ", restored 0";
    if (active->counts.reused_tokens)
      line += fmt::format(", reused {}", *active->counts.reused_tokens);
    Counters& counters = proxy_.counters_;
    counters.add(Counter::kRequests, 1);
    counters.add(Counter::kPromptTokens, tokens);
    counters.add(Counter::kReusedTokens,
                 tokens != 0 ? active->counts.reused_tokens.value_or(0) : 0);
    counters.note(line);
    proxy_.keeper_.finish(*active);
  }

 private:
  Proxy& proxy_;
  std::shared_ptr<ActiveRequest> active_;
  std::string route_;
};

HttpReply Proxy::answer(HttpRequest request) try {
  std::string route(request.path());
  if (route.starts_with(upstream_.prefix)) route.erase(0, upstream_.prefix.size());
  if (request.method == "GET" && route == "/metrics") return metrics(request);
  if (request.method == "POST" && SlotRequest::concerns_slots(route))
    return answer_in_slot(std::move(request), route);
  return send_request(upstream_, request);
} catch (const std::exception& error) {
  return unavailable(error.what());
}

HttpReply Proxy::answer_in_slot(HttpRequest request, std::string_view route) {
  const LlamaClient client(upstream_, request.headers);
  const auto active = std::make_shared<ActiveRequest>();
  const Clock::time_point start = Clock::now();
  try {
    active->request = SlotRequest::read(route, request.body, client);
  } catch (const Error& error) {
    // The server is away or does not accept this client, and gives its own answer if it can.
    counters_.note(fmt::format("{}: passed on as it is, since {}", route, error.what()));
    return send_request(upstream_, request);
  }
  active->tokenize_time = Clock::now() - start;
  keeper_.admit(active, client, request.is_abandoned);
  const auto lease = std::make_shared<SlotLease>(*this, active, route);
  if (active->slot) pin_to_slot(request.body, *active->slot);
  HttpReply reply = send_request(upstream_, request);
  if (!reply.next) {
    lease->scan(reply.body);
    lease->end(reply.status);
    return reply;
  }
  reply.next = [lease, status = reply.status, next = std::move(reply.next)] {
    std::string piece = next();
    piece.empty() ? lease->end(status) : lease->scan(piece);
    return piece;
  };
  return reply;
}

// The proxy's counters follow the server's own metrics, if it offers any.
HttpReply Proxy::metrics(const HttpRequest& request) {
  HttpReply reply;
  try {
    reply = send_request(upstream_, request);
  } catch (const Error&) {
    reply = {};
  }
  if (reply.status == kUnauthorized || reply.status == kForbidden) return reply;
  if (reply.status != kHttpOk || reply.next)
    reply = {.status = kHttpOk, .headers = {{"Content-Type", "text/plain; version=0.0.4"}}};
  reply.body += counters_.exposition();
  return reply;
}

}  // namespace kvtrie
