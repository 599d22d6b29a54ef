#pragma once

#include <map>
#include <mutex>

#include "format/hash/digest.h"
#include "tools/engine/server/llama_client.h"

namespace kvtrie {

// No route of the server tokenizes a prompt with pictures or sound. So this has it tokenize the
// text around them, and count how many tokens each takes. The result has a key for each medium
// (tools/formats/llama/media.h), which is a hash of its data or its URL. The server compares the
// media's own hashes before it reuses their rows, so a wrong key costs only time. Any thread may
// use this.
class MediaPrompts {
 public:
  // A part of a message's content that is a picture, a sound or a video.
  using Part = nlohmann::ordered_json;

  // Takes the media out of a chat completion's body, and leaves small stand-ins.
  static std::vector<Part> extract(nlohmann::ordered_json& chat);
  // Returns the part for an entry of a completion's `multimodal_data`.
  static Part part_of(std::string data, const ServerProps& props);

  // The prompt has the server's marker in the place of each medium. Throws kUnsupported if it has
  // another number of those.
  std::vector<Token> tokenize(std::string_view prompt, std::span<const Part> media,
                              const std::string& marker, const LlamaClient& client);

 private:
  uint32_t length_of(const Part& part, Digest hash, const std::string& marker,
                     const LlamaClient& client);

  std::mutex mutex_;
  std::map<std::pair<std::string, Digest>, uint32_t> lengths_;  // These are by marker and hash.
};

// A server does not tell which projector it has. This shows it a tiny picture or sound in slot 0,
// and returns a hash of what it then predicts, or nothing if it predicts nothing.
std::string observe_projector(const LlamaClient& client, const ServerProps& props);

}  // namespace kvtrie
