#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>

#include "tools/engine/engine.h"
#include "tools/serve/http/http.h"

namespace kvtrie {

struct ServerProps {
  std::string model_path;
  uint32_t slots = 0;           // 0 for a router of several models
  uint32_t context_tokens = 0;  // of one slot
  bool shows_slots = false;
  bool is_sleeping = false;
  std::string marker;  // random for each process, where the build has one
  std::string build;
};

struct SlotSave {
  uint32_t tokens = 0;
  uint64_t size_bytes = 0;
};

// The routes of llama-server that the proxy calls for itself, with a client's credentials. A call
// throws kIo if the server is away, is loading or refuses those, and kUnsupported for other errors.
class LlamaClient {
 public:
  explicit LlamaClient(HttpAddress address, const HttpHeaders& headers = {});

  ServerProps props() const;
  std::vector<Adapter> adapters() const;
  // For each slot, the number of its last task, or -1.
  std::vector<int64_t> last_tasks() const;

  // `prompt` is a text, or a list of texts and tokens.
  std::vector<Token> tokenize(const nlohmann::ordered_json& prompt) const;
  // Of the body of a chat completion.
  std::vector<Token> tokenize_chat(const std::string& chat) const;

  SlotSave save(uint32_t slot, const std::string& file_name) const;
  // These return a number of tokens: restored, erased, and reused.
  uint32_t restore(uint32_t slot, const std::string& file_name) const;
  uint32_t erase(uint32_t slot) const;
  uint32_t prefill(uint32_t slot, std::span<const Token> tokens, bool reuse,
                   const Abandoned& is_abandoned = {}) const;
  // Asks /v1/messages for one token in that slot.
  void send_message(uint32_t slot) const;

 private:
  HttpReply send(const std::string& route, std::string body,
                 const Abandoned& is_abandoned = {}) const;
  // A GET if the body is empty.
  nlohmann::ordered_json call(const std::string& route, std::string body = {}) const;
  nlohmann::ordered_json act(uint32_t slot, std::string_view action,
                             const std::string& file_name) const;

  HttpAddress address_;
  HttpHeaders credentials_;
};

}  // namespace kvtrie
