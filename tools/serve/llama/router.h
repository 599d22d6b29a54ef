// In router mode llama-server runs a server of its own for each model, loads them as requests name
// them, and unloads the least recently used idle one when it holds too many.
#pragma once

#include "tools/engine/server/llama_client.h"

namespace kvtrie {

struct RoutedModel {
  std::string id;
  std::vector<std::string> aliases;
  // These are its server's flags. They have its port, so they change whenever it is loaded.
  std::vector<std::string> arguments;
  bool is_running = false;
  bool can_be_loaded = false;  // It is unloaded, and has been downloaded.
};

std::vector<RoutedModel> routed_models(const LlamaClient& router);

// Has the router make room for the model, and returns once it has begun to load that. Returns false
// if it would not, as when all that it holds are busy.
bool begin_to_load(const LlamaClient& router, const std::string& id);

// Returns once the model has ended, or else when the router should long have killed it.
void unload(const LlamaClient& router, const std::string& id);

// Returns the model that a request is for, or nothing if it names none. The body must have been
// read.
std::string model_named_by(const HttpRequest& request);

// Returns whether the request may make the router unload a model, with no request for another.
bool manages_models(const HttpRequest& request, std::string_view route);

}  // namespace kvtrie
