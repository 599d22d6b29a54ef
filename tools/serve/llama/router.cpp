#include "tools/serve/llama/router.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <thread>

#include "codec/error.h"

namespace kvtrie {

using Json = nlohmann::ordered_json;

std::vector<RoutedModel> routed_models(const LlamaClient& router) {
  using Words = std::vector<std::string>;
  std::vector<RoutedModel> models;
  const Json listing = router.call("/models");
  for (const Json& model : listing.at("data")) {
    const Json& status = model.at("status");
    const std::string state = status.at("value");
    models.push_back({.id = model.at("id"),
                      .aliases = model.value("aliases", Words()),
                      .arguments = status.value("args", Words()),
                      .is_running = state == "loaded" || state == "loading" || state == "sleeping",
                      .can_be_loaded = state == "unloaded"});
  }
  return models;
}

bool begin_to_load(const LlamaClient& router, const std::string& id) try {
  router.call("/models/load", Json{{"model", id}}.dump());
  return true;
} catch (const Error& error) {
  if (error.kind() != ErrorKind::kUnsupported) throw;
  return false;
}

void unload(const LlamaClient& router, const std::string& id) try {
  using namespace std::chrono_literals;
  router.call("/models/unload", Json{{"model", id}}.dump());
  const auto is_it = [&](const RoutedModel& model) { return model.id == id && model.is_running; };
  const auto deadline = std::chrono::steady_clock::now() + 1min;
  while (std::ranges::any_of(routed_models(router), is_it) &&
         std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(10ms);
} catch (const Error& error) {
  // The router refuses if the model has ended already.
  if (error.kind() != ErrorKind::kUnsupported) throw;
}

std::string model_named_by(const HttpRequest& request) {
  if (request.method == "GET") return request.parameter("model").value_or("");
  if (request.method != "POST") return {};
  // Only that one member is kept, so this takes little memory, and time in step with the body.
  using Plain = nlohmann::json;
  const auto is_kept = [](int depth, Plain::parse_event_t event, const Plain& parsed) {
    return event == Plain::parse_event_t::key ? depth == 1 && parsed == "model"
           : depth == 0                       ? event != Plain::parse_event_t::array_start
                                              : parsed.is_string();
  };
  const Plain body = Plain::parse(request.body, is_kept, false);
  return body.contains("model") && body["model"].is_string() ? body["model"] : "";
}

bool manages_models(const HttpRequest& request, std::string_view route) {
  if (!route.starts_with("/models") && route != "/v1/models") return false;
  return request.method == "POST" || request.method == "DELETE" || request.parameter("reload");
}

}  // namespace kvtrie
