#include "tools/serve/llama/media_prompts.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "format/records/limits.h"
#include "tools/formats/llama/media.h"

namespace kvtrie {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMostRemembered = 4096;

// These are where each kind of part has its data or its URL.
constexpr std::array kDataFields{"/image_url/url",    "/input_audio/data", "/input_audio/url",
                                 "/input_video/data", "/input_video/url",  "/video_url/url"};

// The server decodes this from base64 as it applies its template, but does not look at the result.
constexpr const char* kStandIn = "AAAA";

// In base64, these are a picture of 4 by 4 pixels, and the start of a WAV file with a tenth of a
// second of silence, which takes this many more digits.
constexpr const char* kTinyPicture =
    "UDYKNCA0CjI1NQoAJUpvlLneAyhNcpe84QYrUHWav+QJLlN4ncLnDDFWe6DF6g80WX6jyO0SN1yBpssK";
constexpr const char* kSoundStart = "UklGRqYMAABXQVZFZm10IBAAAAABAAEAgD4AAAB9AAACABAAZGF0YYIMAAAA";
constexpr size_t kSilenceDigits = 4268;

// A projector is known by this many likeliest tokens, with their log-probabilities rounded to this
// step, which lies well above what another batch size changes.
constexpr int kObservedTokens = 4;
constexpr double kObservedStep = 0.1;

template <class PartOrConst>
PartOrConst* data_of(PartOrConst& part) {
  for (const char* const field : kDataFields) {
    if (const Json::json_pointer place(field); part.contains(place)) return &part.at(place);
  }
  return nullptr;
}

Json chat_with(Json part) {
  const Json message{{"role", "user"}, {"content", Json::array({std::move(part)})}};
  return {{"messages", Json::array({message})}};
}

// The server tokenizes each text between two markers on its own. This has it do the same, with a
// cell of media in the place of each marker.
std::vector<Token> tokenize_around(std::string_view prompt, const std::string& marker,
                                   const LlamaClient& client) {
  Json pieces = Json::array();
  for (size_t at = 0; (at = prompt.find(marker)) != std::string_view::npos;
       prompt.remove_prefix(at + marker.size())) {
    pieces.push_back(prompt.substr(0, at));
    pieces.push_back(kMediaCell);
  }
  pieces.push_back(prompt);
  return client.tokenize(pieces.dump());
}

// A server that cannot count them still gets the text before the medium restored.
uint32_t count_tokens(const Json& part, const std::string& marker, const LlamaClient& client) try {
  Json chat = chat_with(part);
  const uint64_t all =
      client.call("/v1/chat/completions/input_tokens", chat.dump()).at("input_tokens");
  MediaPrompts::extract(chat);
  const size_t text = tokenize_around(client.format_chat(chat.dump()), marker, client).size() - 1;
  return all > text && all < kMaxRows ? static_cast<uint32_t>(all - text) : 1;
} catch (const Error& error) {
  if (error.kind() != ErrorKind::kUnsupported) throw;
  return 1;
}

}  // namespace

std::vector<MediaPrompts::Part> MediaPrompts::extract(Json& chat) {
  std::vector<Part> media;
  for (Json& message : chat.at("messages")) {
    if (!message.contains("content") || !message["content"].is_array()) continue;
    for (Json& part : message["content"]) {
      Json* const data = data_of(part);
      if (data == nullptr) continue;
      Json taken = std::exchange(*data, kStandIn);
      *data_of(media.emplace_back(part)) = std::move(taken);
    }
  }
  return media;
}

// The server tells a picture from a sound by its bytes, whichever kind of part it comes in.
MediaPrompts::Part MediaPrompts::part_of(std::string data, const ServerProps& props) {
  if (props.sees) return {{"type", "image_url"}, {"image_url", {{"url", std::move(data)}}}};
  return {{"type", "input_audio"}, {"input_audio", {{"data", std::move(data)}}}};
}

uint32_t MediaPrompts::length_of(const Part& part, Digest hash, const std::string& marker,
                                 const LlamaClient& client) {
  std::unique_lock lock(mutex_);
  if (const auto known = lengths_.find({marker, hash}); known != lengths_.end())
    return known->second;
  lock.unlock();
  const uint32_t length = count_tokens(part, marker, client);
  lock.lock();
  if (lengths_.size() == kMostRemembered) lengths_.clear();
  return lengths_[{marker, hash}] = length;
}

std::vector<Token> MediaPrompts::tokenize(std::string_view prompt, std::span<const Part> media,
                                          const std::string& marker, const LlamaClient& client) {
  const std::vector<Token> marked = tokenize_around(prompt, marker, client);
  if (std::ranges::count(marked, kMediaCell) != std::ssize(media))
    fail(ErrorKind::kUnsupported, "the prompt does not have a marker for each medium");
  std::vector<Token> tokens;
  auto part = media.begin();
  for (const Token token : marked) {
    if (token != kMediaCell) {
      tokens.push_back(token);
      continue;
    }
    std::string_view data = data_of(*part)->get_ref<const std::string&>();
    if (data.starts_with("data:")) data.remove_prefix(data.find(',') + 1);
    const Digest hash = digest_of(bytes_of(data));
    append_medium(hash, length_of(*part++, hash, marker, client), tokens);
    if (tokens.size() > kMaxRows) fail(ErrorKind::kUnsupported, "the prompt is too long");
  }
  return tokens;
}

std::string observe_projector(const LlamaClient& client, const ServerProps& props) try {
  const std::string data =
      props.sees ? kTinyPicture : kSoundStart + std::string(kSilenceDigits, 'A');
  const Json prompt{{"prompt_string", props.marker + "."},
                    {"multimodal_data", Json::array({data})}};
  const Json body{{"prompt", prompt}, {"id_slot", 0},     {"cache_prompt", false},
                  {"n_predict", 1},   {"temperature", 0}, {"n_probs", kObservedTokens}};
  const Json reply = client.call("/completion", body.dump());
  std::vector<int64_t> seen;
  for (const Json& token : reply.at("completion_probabilities").at(0).at("top_logprobs")) {
    seen.push_back(token.at("id"));
    seen.push_back(std::llround(token.at("logprob").get<double>() / kObservedStep));
  }
  return fmt::format("{:016x}", checksum_of(bytes_of(seen)));
} catch (const Error& error) {
  if (error.kind() != ErrorKind::kUnsupported) throw;
  return {};
} catch (const Json::exception&) {
  return {};
}

}  // namespace kvtrie
