#include "tools/serve/proxy.h"

#include <nlohmann/json.hpp>

namespace kvtrie {
namespace {

constexpr int kUnauthorized = 401;
constexpr int kForbidden = 403;
constexpr int kUnavailable = 503;  // as the server says while it loads, so clients try again

HttpReply unavailable(std::string_view why) {
  const nlohmann::json error{{"code", kUnavailable},
                             {"message", fmt::format("kvtrie: {}", why)},
                             {"type", "unavailable_error"}};
  return {.status = kUnavailable,
          .headers = {{"Content-Type", "application/json; charset=utf-8"}},
          .body = nlohmann::json{{"error", error}}.dump()};
}

}  // namespace

// Holds an admitted request's slot until the reply ends, in whichever way, and then logs it.
class Proxy::Passage {
 public:
  Passage(Proxy& proxy, std::shared_ptr<Flight> flight, std::string_view route)
      : proxy_(proxy), flight_(std::move(flight)), route_(route) {}
  ~Passage() { end(flight_ && flight_->counts.has_ended ? kHttpOk : 0); }
  Passage(const Passage&) = delete;
  Passage& operator=(const Passage&) = delete;

  void scan(std::string_view piece) { flight_->counts.scan(piece); }

  void end(int status) {
    if (!flight_) return;
    const std::shared_ptr<Flight> flight = std::move(flight_);
    flight->status = status;
    const size_t tokens = flight->slot ? flight->request.tokens.size() : 0;
    std::string line =
        fmt::format("{} {}: ", route_, status != 0 ? std::to_string(status) : "broken off");
    if (flight->slot) line += fmt::format("slot {}, ", *flight->slot);
    line += tokens != 0 ? fmt::format("{} tokens", tokens) : "not cached";
    line += flight->restored
                ? fmt::format(", restored {} from '{}' in {:.2f} s", flight->restored->tokens,
                              flight->restored->name, flight->restored->seconds)
                : ", restored 0";
    if (flight->counts.reused_tokens)
      line += fmt::format(", reused {}", *flight->counts.reused_tokens);
    Counters& counters = proxy_.counters_;
    counters.add(Counter::kRequests, 1);
    counters.add(Counter::kPromptTokens, tokens);
    counters.add(Counter::kReusedTokens,
                 tokens != 0 ? flight->counts.reused_tokens.value_or(0) : 0);
    counters.note(line);
    proxy_.keeper_.land(*flight);
  }

 private:
  Proxy& proxy_;
  std::shared_ptr<Flight> flight_;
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
  const auto flight = std::make_shared<Flight>();
  const Clock::time_point start = Clock::now();
  try {
    flight->request = SlotRequest::read(route, request.body, client);
  } catch (const Error& error) {
    // The server is away or does not accept this client, and gives its own answer if it can.
    counters_.note(fmt::format("{}: passed on as it is, since {}", route, error.what()));
    return send_request(upstream_, request);
  }
  flight->reading = Clock::now() - start;
  keeper_.admit(flight, client, request.is_abandoned);
  const auto passage = std::make_shared<Passage>(*this, flight, route);
  if (flight->slot) pin_to_slot(request.body, *flight->slot);
  HttpReply reply = send_request(upstream_, request);
  if (!reply.next) {
    passage->scan(reply.body);
    passage->end(reply.status);
    return reply;
  }
  reply.next = [passage, status = reply.status, next = std::move(reply.next)] {
    std::string piece = next();
    piece.empty() ? passage->end(status) : passage->scan(piece);
    return piece;
  };
  return reply;
}

// After the server's own, if it offers any.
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
