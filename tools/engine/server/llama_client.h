#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>

#include "tools/engine/engine.h"
#include "tools/engine/server/slot_report.h"
#include "tools/http/http.h"

namespace kvtrie {

// This is what the route /props reports.
struct ServerProps {
  std::string model_path;
  uint32_t slots = 0;           // A router of several models has none.
  uint32_t context_tokens = 0;  // This is the context of one slot.
  bool shows_slots = false;     // The route /slots is enabled.
  bool is_sleeping = false;
  std::string marker;  // It is random for each process, or empty on an older build.
  std::string build;
  bool sees = false;  // It takes pictures.
  bool hears = false;

  // These are a router's. It holds at most this many models, or any number for 0.
  bool is_router = false;
  uint32_t most_models = 0;
  bool loads_on_demand = false;
};

struct SlotSave {
  uint32_t tokens = 0;
  uint64_t size_bytes = 0;
};

// Makes kvtrie's own calls to llama-server, with the credentials among a client's headers. A
// call throws kIo if the server is away, is loading or refuses those, and kUnsupported for other
// errors.
class LlamaClient {
 public:
  explicit LlamaClient(HttpAddress address, const HttpHeaders& headers = {});
  // Returns a client whose calls throw kInterrupted once `is_abandoned` is true.
  LlamaClient until(Abandoned is_abandoned) const;

  // Returns a client whose calls a router passes on to this model. They never make it load that.
  LlamaClient for_model(std::string model) const;
  // Has the router load the model unless it has, and returns the answer for its properties.
  HttpReply wait_for_model() const;

  // Returns the server's answer to a request for its properties, whatever the status. That shows
  // whether it accepts the credentials, and does not wake it.
  HttpReply ask_for_props() const;
  // Throws unless that answer has them.
  ServerProps read_props(const HttpReply& reply) const;
  ServerProps props() const { return read_props(ask_for_props()); }
  std::vector<Adapter> adapters() const;
  std::vector<SlotReport> slot_reports() const;

  // `prompt` is the JSON of a text, or of a list of texts and tokens.
  std::vector<Token> tokenize(std::string_view prompt) const;
  // These return the prompt that the server builds from the body of a chat completion.
  std::string format_chat(const std::string& chat) const;
  std::vector<Token> tokenize_chat(const std::string& chat) const;

  SlotSave save(uint32_t slot, const std::string& file_name) const;
  // These return how many tokens were restored, erased and reused, respectively.
  uint32_t restore(uint32_t slot, const std::string& file_name) const;
  uint32_t erase(uint32_t slot) const;
  uint32_t prefill(std::optional<uint32_t> slot, std::span<const Token> tokens, bool reuse) const;
  // Asks /v1/messages for one token in that slot.
  void send_message(uint32_t slot) const;

  // These reach any route. They make a GET if the body is empty, and otherwise a POST. The second
  // hands over each event of a streamed reply.
  nlohmann::ordered_json call(const std::string& route, std::string body = {}) const;
  void stream(const std::string& route, std::string body,
              const std::function<void(const nlohmann::ordered_json&)>& on_event) const;

 private:
  HttpReply open(const std::string& route, std::string body, std::chrono::seconds timeout) const;
  HttpReply send(const std::string& route, std::string body, std::chrono::seconds timeout) const;
  void require_served(const std::string& route, const HttpReply& reply) const;
  nlohmann::ordered_json json_of(const std::string& route, const HttpReply& reply) const;
  nlohmann::ordered_json act(uint32_t slot, std::string_view action,
                             const std::string& file_name) const;

  HttpAddress address_;
  HttpHeaders credentials_;
  Abandoned is_abandoned_;
  std::string model_;
};

}  // namespace kvtrie
