#pragma once

// This folder holds what the proxy knows about llama-server:
//
//   llama_backend  carries out the scheduler's actions, with the others here and with store/;
//   slot_mover     is its part that saves and restores one slot;
//   llama_client   calls the server's routes: properties, tokenizing, and slot actions;
//   server_traits  finds out by experiment how one running server treats its slots;
//   server_guards  keeps the guards that the server has only when clients reach it directly;
//   slot_request   reads a client's request: which tokens it will run, and in how many slots;
//   chat_forms     rewrites the bodies of the other chat routes as chat completions;
//   reply_scanner  picks the token counts out of a reply as it streams by;
//   slot_transfer  has the server write or read a slot file, and checks that;
//   row_check      tells whether stored rows are those that this server would compute.
//
// The server is a stock one of any build, and is reached only through its public routes and its
// slot folder. So the proxy has no tokenizer and no chat template of its own, and asks the server.
// The layout of a slot file is in tools/formats/llama.

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>

#include "tools/engine/engine.h"
#include "tools/serve/http/http.h"
#include "tools/serve/scheduler/messages.h"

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
};

struct SlotSave {
  uint32_t tokens = 0;
  uint64_t size_bytes = 0;
};

// Makes the proxy's own calls to llama-server, with the credentials among a client's headers. A
// call throws kIo if the server is away, is loading or refuses those, and kUnsupported for other
// errors.
class LlamaClient {
 public:
  explicit LlamaClient(HttpAddress address, const HttpHeaders& headers = {});
  // Returns a client whose calls throw kInterrupted once `is_abandoned` is true.
  LlamaClient until(Abandoned is_abandoned) const;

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
  // Returns the tokens of the prompt that the server builds from the body of a chat completion.
  std::vector<Token> tokenize_chat(const std::string& chat) const;

  SlotSave save(uint32_t slot, const std::string& file_name) const;
  // These return how many tokens were restored, erased and reused, respectively.
  uint32_t restore(uint32_t slot, const std::string& file_name) const;
  uint32_t erase(uint32_t slot) const;
  uint32_t prefill(uint32_t slot, std::span<const Token> tokens, bool reuse) const;
  // Asks /v1/messages for one token in that slot.
  void send_message(uint32_t slot) const;

 private:
  // These make a GET if the body is empty, and otherwise a POST.
  HttpReply send(const std::string& route, std::string body, std::chrono::seconds timeout) const;
  nlohmann::ordered_json call(const std::string& route, std::string body = {}) const;
  void require_served(const std::string& route, const HttpReply& reply) const;
  nlohmann::ordered_json json_of(const std::string& route, const HttpReply& reply) const;
  nlohmann::ordered_json act(uint32_t slot, std::string_view action,
                             const std::string& file_name) const;

  HttpAddress address_;
  HttpHeaders credentials_;
  Abandoned is_abandoned_;
};

}  // namespace kvtrie
