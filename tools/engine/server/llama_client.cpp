#include "tools/engine/server/llama_client.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "codec/error.h"

namespace kvtrie {
namespace {

using Json = nlohmann::ordered_json;

// These are all the headers by which the server decides whether to serve a request.
constexpr std::array kCredentials{"Authorization", "X-Api-Key",      "Cookie",        "Host",
                                  "Origin",        "Sec-Fetch-Site", "Sec-Fetch-Mode"};
// These statuses mean that the server refuses the credentials, or is not ready.
constexpr std::array kRefusedOrNotReady{401, 403, 502, 503};

// The server answers /props at once. Its other routes may wait for a batch, for a large file or for
// the model to load, and a long prefill on a CPU takes many batches.
constexpr std::chrono::seconds kPropsTimeout{5};
constexpr std::chrono::seconds kCallTimeout{300};
constexpr std::chrono::seconds kPrefillTimeout{3600};
// Prefills of up to this many tokens are the proxy's probes.
constexpr size_t kShortPrefillTokens = 128;

HttpReply whole(HttpReply reply) {
  const auto next = std::exchange(reply.next, nullptr);
  for (std::string piece; next && !(piece = next()).empty();) reply.body += piece;
  return reply;
}

std::string message_of(const HttpReply& reply) {
  const Json body = Json::parse(reply.body, nullptr, false);
  const Json::json_pointer place("/error/message");
  const bool has_message = body.contains(place) && body[place].is_string();
  return fmt::format("status {}{}", reply.status,
                     has_message ? " (" + body[place].get<std::string>() + ")" : "");
}

}  // namespace

LlamaClient::LlamaClient(HttpAddress address, const HttpHeaders& headers)
    : address_(std::move(address)) {
  std::ranges::copy_if(headers, std::back_inserter(credentials_), [](const auto& header) {
    return std::ranges::any_of(
        kCredentials, [&](const char* name) { return is_same_header(header.first, name); });
  });
  credentials_.emplace_back("Content-Type", "application/json");
}

LlamaClient LlamaClient::until(Abandoned is_abandoned) const {
  LlamaClient client = *this;
  client.is_abandoned_ = std::move(is_abandoned);
  return client;
}

LlamaClient LlamaClient::for_model(std::string model) const {
  LlamaClient client = *this;
  client.model_ = std::move(model);
  return client;
}

HttpReply LlamaClient::wait_for_model() const {
  return for_model({}).send("/props?autoload=true&model=" + encode_for_query(model_), {},
                            kPrefillTimeout);
}

HttpReply LlamaClient::open(const std::string& route, std::string body,
                            std::chrono::seconds timeout) const {
  if (is_abandoned_ && is_abandoned_()) fail(ErrorKind::kInterrupted, "interrupted");
  std::string target = address_.prefix + route;
  if (!model_.empty()) {
    // A router reads the model's name from the query of a GET, and from the body of a POST.
    target += fmt::format("{}autoload=false&model={}", route.find('?') == route.npos ? '?' : '&',
                          encode_for_query(model_));
    if (const size_t start = body.find('{'); start != std::string::npos)
      body.insert(start + 1, fmt::format(R"("model":{},)", Json(model_).dump()));
  }
  return send_request(address_, {.method = body.empty() ? "GET" : "POST",
                                 .target = std::move(target),
                                 .headers = credentials_,
                                 .body = std::move(body),
                                 .is_abandoned = is_abandoned_,
                                 .timeout = timeout});
}

HttpReply LlamaClient::send(const std::string& route, std::string body,
                            std::chrono::seconds timeout) const {
  return whole(open(route, std::move(body), timeout));
}

void LlamaClient::stream(const std::string& route, std::string body,
                         const std::function<void(const Json&)>& on_event) const {
  constexpr std::string_view kData = "data: ";
  HttpReply reply = open(route, std::move(body), kCallTimeout);
  if (reply.status != kHttpOk || !reply.next)
    return on_event(json_of(route, whole(std::move(reply))));
  std::string text;
  for (std::string piece; !(piece = reply.next()).empty();) {
    text += piece;
    for (size_t end = 0; (end = text.find('\n')) != std::string::npos; text.erase(0, end + 1)) {
      if (!text.starts_with(kData)) continue;
      const Json event = Json::parse(text.substr(kData.size(), end - kData.size()), nullptr, false);
      if (event.is_object()) on_event(event);
    }
  }
}

void LlamaClient::require_served(const std::string& route, const HttpReply& reply) const {
  if (std::ranges::count(kRefusedOrNotReady, reply.status) != 0)
    fail(ErrorKind::kIo, "{} answers {} with {}", address_.url(), route, message_of(reply));
}

Json LlamaClient::json_of(const std::string& route, const HttpReply& reply) const {
  require_served(route, reply);
  Json result = Json::parse(reply.body, nullptr, false);
  if (reply.status != kHttpOk || !result.is_structured()) {
    fail(ErrorKind::kUnsupported, "{} answers {} with {}", address_.url(), route,
         reply.status != kHttpOk ? message_of(reply) : "something other than JSON");
  }
  return result;
}

Json LlamaClient::call(const std::string& route, std::string body) const {
  return json_of(route, send(route, std::move(body), kCallTimeout));
}

HttpReply LlamaClient::ask_for_props() const { return send("/props", {}, kPropsTimeout); }

ServerProps LlamaClient::read_props(const HttpReply& reply) const {
  const Json props = json_of("/props", reply);
  return {
      .model_path = props.value("model_path", ""),
      .slots = props.value("total_slots", 0U),
      .context_tokens = props.value(Json::json_pointer("/default_generation_settings/n_ctx"), 0U),
      .shows_slots = props.value("endpoint_slots", false),
      .is_sleeping = props.value("is_sleeping", false),
      .marker = props.value("media_marker", ""),
      .build = props.value("build_info", ""),
      .sees = props.value(Json::json_pointer("/modalities/vision"), false),
      .hears = props.value(Json::json_pointer("/modalities/audio"), false),
      .is_router = props.value("role", "") == "router",
      .most_models = props.value("max_instances", 0U),
      .loads_on_demand = props.value("models_autoload", true)};
}

std::vector<Adapter> LlamaClient::adapters() const {
  std::vector<Adapter> adapters;
  for (const Json& adapter : call("/lora-adapters"))
    adapters.push_back({.path = adapter.at("path"), .scale = adapter.at("scale")});
  return adapters;
}

std::vector<SlotReport> LlamaClient::slot_reports() const {
  std::vector<SlotReport> reports;
  for (const Json& slot : call("/slots")) {
    reports.push_back({.is_busy = slot.value("is_processing", false),
                       .task = slot.value("id_task", int64_t{-1})});
    if (slot.contains("n_prompt_tokens"))
      reports.back().tokens = slot["n_prompt_tokens"].get<uint32_t>();
  }
  return reports;
}

std::vector<Token> LlamaClient::tokenize(std::string_view prompt) const {
  return call("/tokenize", fmt::format(R"({{"content":{},"add_special":true}})", prompt))
      .at("tokens");
}

std::string LlamaClient::format_chat(const std::string& chat) const {
  return call("/apply-template", chat).at("prompt");
}

std::vector<Token> LlamaClient::tokenize_chat(const std::string& chat) const {
  return tokenize(Json(format_chat(chat)).dump());
}

Json LlamaClient::act(uint32_t slot, std::string_view action, const std::string& file_name) const {
  return call(fmt::format("/slots/{}?action={}", slot, action),
              Json{{"filename", file_name}}.dump());
}

SlotSave LlamaClient::save(uint32_t slot, const std::string& file_name) const {
  const Json result = act(slot, "save", file_name);
  return {.tokens = result.at("n_saved"), .size_bytes = result.at("n_written")};
}

uint32_t LlamaClient::restore(uint32_t slot, const std::string& file_name) const {
  return act(slot, "restore", file_name).at("n_restored");
}

uint32_t LlamaClient::erase(uint32_t slot) const { return act(slot, "erase", "").at("n_erased"); }

// The server samples one token all the same, and reports an error if that is half a character. So
// the status says nothing, and a save tells what the slot holds.
uint32_t LlamaClient::prefill(std::optional<uint32_t> slot, std::span<const Token> tokens,
                              bool reuse) const {
  const Json body{{"prompt", std::vector(tokens.begin(), tokens.end())},
                  {"id_slot", slot ? int64_t{*slot} : -1},
                  {"n_predict", 0},
                  {"cache_prompt", reuse},
                  {"n_cache_reuse", 0},
                  {"response_fields", Json::array({"timings"})}};
  const HttpReply reply =
      send("/completion", body.dump(),
           tokens.size() <= kShortPrefillTokens ? kCallTimeout : kPrefillTimeout);
  require_served("/completion", reply);
  const Json result = Json::parse(reply.body, nullptr, false);
  return result.is_object() ? result.value(Json::json_pointer("/timings/cache_n"), 0U) : 0;
}

void LlamaClient::send_message(uint32_t slot) const {
  const Json message{{"role", "user"}, {"content", "."}};
  send("/v1/messages",
       Json{{"messages", Json::array({message})}, {"max_tokens", 1}, {"id_slot", slot}}.dump(),
       kCallTimeout);
}

}  // namespace kvtrie
