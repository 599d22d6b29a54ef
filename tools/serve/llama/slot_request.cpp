#include "tools/serve/llama/slot_request.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "format/session/token_index.h"
#include "tools/formats/parsing/json_shape.h"
#include "tools/library/text_search.h"
#include "tools/serve/llama/chat_forms.h"

namespace kvtrie {
namespace {

// A body is read into sorted objects. One that keeps its keys in order takes time with the square
// of their number, so that kind is used only where the order bears on the prompt.
using Json = nlohmann::json;
using OrderedJson = nlohmann::ordered_json;
using Kind = SlotRequest::Kind;

// These routes take a prompt. The others take slots too, or change what those hold.
constexpr auto kPromptRoutes = std::to_array<std::string_view>(
    {"/completion", "/completions", "/chat/completions", "/messages", "/responses", "/infill"});
constexpr auto kOtherRoutes = std::to_array<std::string_view>(
    {"/embedding", "/embeddings", "/rerank", "/reranking", "/systemone", "/tts", "/audio/speech",
     "/audio/transcriptions", "/lora-adapters", "/predict"});
constexpr std::string_view kSlotRoute = "/slots/";

// This many comparisons of keys take some tens of milliseconds. It allows one object of 4,000 keys.
constexpr uint64_t kMostKeyComparisons = 8'000'000;
// Parsing a body and rewriting it takes up to this much memory for each byte, and for each value.
constexpr uint64_t kParsingBytesPerByte = 6;
constexpr uint64_t kParsingBytesPerValue = 256;
// A byte of text may be a token, which is printed, and then parsed into a growing array.
constexpr uint64_t kTokenizingBytesPerByte = 64;
// An outline has a hash for each piece of this size.
constexpr size_t kOutlinePieceBytes = 64;
constexpr size_t kMostOutlinePieces = 4096;
// The server makes a checkpoint four tokens before a prompt's end, and must run one more.
constexpr uint32_t kTokensAfterBoundary = 3;

std::string_view without_version(std::string_view route) {
  return route.starts_with("/v1/") ? route.substr(3) : route;
}

bool is_text_only(const Json& chat) {
  const auto is_text = [](const Json& part) {
    const std::string type = part.value("type", "");
    return type == "text" || type == "tool_reference";
  };
  return std::ranges::all_of(chat.at("messages"), [&](const Json& message) {
    const auto content = message.find("content");
    return content == message.end() || !content->is_array() ||
           std::ranges::all_of(*content, is_text);
  });
}

// A list is one prompt if it has tokens in it, and else several.
bool is_list_of_prompts(const Json& prompt) {
  return prompt.is_array() && std::ranges::none_of(prompt, &Json::is_number);
}

double number_in(const Json& object, const char* key, double otherwise) {
  return object.contains(key) && object[key].is_number() ? object[key].get<double>() : otherwise;
}

std::vector<Token> outline_of(const Json& form) {
  std::string text;
  for (const char* key : {"lora", "messages", "input_extra", "input_prefix", "prompt"}) {
    if (form.contains(key)) text += form[key].dump();
  }
  std::vector<Token> outline;
  for (std::string_view rest = text;
       rest.size() > kOutlinePieceBytes && outline.size() < kMostOutlinePieces;
       rest.remove_prefix(kOutlinePieceBytes))
    outline.push_back(
        static_cast<Token>(checksum_of(bytes_of(rest.substr(0, kOutlinePieceBytes)))));
  return outline;
}

// Returns no tokens if the budget has no room to tokenize the prompt.
std::vector<Token> tokenize_with_media(const Json* prompt, const std::string& chat,
                                       const RequestReader& reader) {
  std::vector<MediaPrompts::Part> media;
  std::string text;
  if (prompt != nullptr) {
    text = prompt->at("prompt_string");
    for (const Json& data : prompt->value("multimodal_data", Json::array()))
      media.push_back(MediaPrompts::part_of(data, reader.props));
  } else {
    OrderedJson body = OrderedJson::parse(chat);
    media = MediaPrompts::extract(body);
    text = reader.client.format_chat(body.dump());
  }
  const MemoryBudget::Claim claim = reader.budget.try_claim(kTokenizingBytesPerByte * text.size());
  return claim ? reader.media.tokenize(text, media, reader.props.marker, reader.client)
               : std::vector<Token>();
}

// Fills in `request`. If this returns early or throws, the kind so far is the cautious one.
void read_prompt(std::string_view route, const std::string& text, const JsonShape& shape,
                 const RequestReader& reader, SlotRequest& request) {
  const LlamaClient& client = reader.client;
  const bool is_completion = route == "/completion" || route == "/completions";
  const bool is_translated = request.is_messages || route == "/responses";
  const bool can_keep_order = shape.key_comparisons <= kMostKeyComparisons;
  const Json body = Json::parse(text);
  if (!body.is_object() || body.empty()) return;
  // Agents send `store: false` by habit, so that is no wish of their users.
  if (body.value("kvtrie_store", Json(true)) != true || body.value("cache_prompt", Json()) == false)
    request.may_be_stored = false;
  if (is_translated && !can_keep_order) return;
  const std::string translated = !is_translated ? ""
                                 : request.is_messages
                                     ? chat_of_messages(OrderedJson::parse(text)).dump()
                                     : chat_of_responses(OrderedJson::parse(text)).dump();
  const Json translated_form = is_translated ? Json::parse(translated) : Json();
  const Json& form = is_translated ? translated_form : body;
  if (number_in(form, "n", 1) > 1 || number_in(form, "n_cmpl", 1) > 1) return;
  const Json* prompt = is_completion ? &body.at("prompt") : nullptr;
  if (prompt != nullptr && is_list_of_prompts(*prompt)) {
    if (prompt->size() != 1) return;
    prompt = &prompt->front();
  }
  if (const double slot = number_in(form, "id_slot", number_in(body, "id_slot", -1)); slot != -1) {
    if (slot < 0 || slot > INT32_MAX) return;
    request.slot = static_cast<uint32_t>(slot);
  }
  request.kind = Kind::kOpaque;
  if (const double chunk = number_in(form, "n_cache_reuse", -1); chunk >= 0 && chunk <= INT32_MAX)
    request.min_chunk = static_cast<uint32_t>(chunk);
  request.reuses_cache = form.value("cache_prompt", Json()) != false;
  request.may_be_stored = request.may_be_stored && request.reuses_cache;
  const bool is_plain = form.value("lora", Json()).empty() && route != "/infill";
  const bool is_text = is_plain && (prompt != nullptr ? !prompt->is_object() : is_text_only(form));
  const MemoryBudget::Claim claim =
      reader.budget.try_claim(is_text ? kTokenizingBytesPerByte * text.size() : 0);
  if (!is_text || !claim) {
    if (is_plain && !is_text && can_keep_order && !reader.props.marker.empty())
      request.tokens = tokenize_with_media(prompt, is_translated ? translated : text, reader);
    if (request.tokens.empty()) request.outline = outline_of(form);
  } else if (prompt != nullptr) {
    request.tokens = client.tokenize(prompt->dump());
  } else {
    std::string chat = is_translated ? translated : text;
    try {
      request.tokens = client.tokenize_chat(chat);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kUnsupported || !request.is_messages) throw;
      OrderedJson older = OrderedJson::parse(chat);
      if (!drop_tool_references(older)) throw;
      chat = older.dump();
      request.tokens = client.tokenize_chat(chat);
    }
    request.messages = static_cast<uint32_t>(form["messages"].size());
    if (can_keep_order) request.chat = std::move(chat);
  }
  if (!request.tokens.empty()) request.kind = Kind::kText;
}

}  // namespace

bool concerns_slots(const HttpRequest& request, std::string_view route) {
  if (request.method != "POST") return false;
  route = without_version(route);
  return std::ranges::count(kPromptRoutes, route) + std::ranges::count(kOtherRoutes, route) != 0 ||
         route.starts_with(kSlotRoute);
}

SlotRequest read_slot_request(std::string_view route, const HttpRequest& http,
                              const RequestReader& reader) {
  route = without_version(route);
  const std::string caching = folded_text(http.header("Cache-Control").value_or(""));
  SlotRequest request{.may_be_stored = caching.find("no-store") == std::string::npos,
                      .has_prompt = std::ranges::count(kPromptRoutes, route) != 0,
                      .is_messages = route == "/messages",
                      .is_resumable = http.header("X-Conversation-Id").has_value(),
                      .edits_slots = route.starts_with(kSlotRoute) &&
                                     http.target.find("action=save") == std::string::npos};
  if (!request.has_prompt) return request;
  const JsonShape shape = shape_of(http.body);
  const MemoryBudget::Claim claim = reader.budget.try_claim(
      kParsingBytesPerByte * http.body.size() + kParsingBytesPerValue * shape.values);
  if (!shape.is_shallow || !claim) return request;
  // What is wrong with a request is for the server to say.
  try {
    read_prompt(route, http.body, shape, reader, request);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kUnsupported) throw;
  } catch (const Json::exception&) {
    return request;
  }
  return request;
}

// If the body has an `id_slot` already, the server takes the later of the two.
void pin_to_slot(std::string& body, uint32_t slot) {
  // A NUL ends the JSON for the server.
  body.insert(body.rfind('}', body.find('\0')), fmt::format(R"(,"id_slot":{})", slot));
}

std::vector<uint32_t> turn_boundaries(const SlotRequest& request, const LlamaClient& client) {
  const uint32_t last =
      std::max(static_cast<uint32_t>(request.tokens.size()), kTokensAfterBoundary) -
      kTokensAfterBoundary;
  if (request.chat.empty()) return {last};
  const OrderedJson chat = OrderedJson::parse(request.chat);
  // Templates rewrite the past in their own ways, so the server is shown both futures.
  const auto kept_by = [&](const OrderedJson& other) {
    return std::min(last, common_length(request.tokens, client.tokenize_chat(other.dump())));
  };
  OrderedJson continued = chat;
  if (chat["messages"].back()["role"] != "assistant")
    continued["messages"].push_back({{"role", "assistant"}, {"content", "\x01"}});
  continued["messages"].push_back({{"role", "user"}, {"content", "\x01"}});
  OrderedJson edited = chat;
  edited["messages"].back()["content"] = "\x01";
  // The last common token may merge with what an edit puts after it.
  return {kept_by(continued), std::max(kept_by(edited), 1U) - 1};
}

uint32_t tokens_before_tool_calls(const SlotRequest& request, const LlamaClient& client) {
  if (request.chat.empty()) return 0;
  OrderedJson chat = OrderedJson::parse(request.chat);
  OrderedJson& messages = chat["messages"];
  const size_t count = messages.size();
  while (!messages.empty() && messages.back()["role"] != "user")
    messages.erase(messages.size() - 1);
  if (messages.empty() || messages.size() == count) return 0;
  messages.back()["content"] = "\x01";
  return common_length(request.tokens, client.tokenize_chat(chat.dump()));
}

}  // namespace kvtrie
