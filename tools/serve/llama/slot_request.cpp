#include "tools/serve/llama/slot_request.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "format/session/token_index.h"
#include "tools/serve/llama/chat_forms.h"

namespace kvtrie {
namespace {

using Json = nlohmann::ordered_json;
using Kind = SlotRequest::Kind;

// A POST to a route with one of these endings uses no slot.
constexpr auto kSlotlessRoutes = std::to_array<std::string_view>(
    {"/tokenize", "/detokenize", "/apply-template", "/props", "/input_tokens", "/count_tokens",
     "/completions/control", "/streams/lookup", "/tools", "/cors-proxy"});
// Copying JSON recurses, so a body that is nested far deeper than any real one is not parsed.
constexpr int kDeepestNesting = 256;
// The server makes a checkpoint four tokens before a prompt's end, and must run one more.
constexpr uint32_t kTailTokens = 3;

bool is_shallow(std::string_view text) {
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size() && depth <= kDeepestNesting; ++i) {
    if (text[i] == '\\') {
      ++i;
    } else if (text[i] == '"') {
      quoted = !quoted;
    } else if (!quoted) {
      depth += static_cast<int>(text[i] == '[' || text[i] == '{') -
               static_cast<int>(text[i] == ']' || text[i] == '}');
    }
  }
  return depth <= kDeepestNesting;
}

bool is_text_only(const Json& chat) {
  return std::ranges::all_of(chat.at("messages"), [](const Json& message) {
    const auto content = message.find("content");
    return content == message.end() || !content->is_array() ||
           std::ranges::all_of(*content,
                               [](const Json& part) { return part.value("type", "") == "text"; });
  });
}

// A list is one prompt if it has tokens in it, and else several.
bool is_list_of_prompts(const Json& prompt) {
  return prompt.is_array() && std::ranges::none_of(prompt, &Json::is_number);
}

void read_chat(const Json& chat, std::string text, const LlamaClient& client,
               SlotRequest& request) {
  if (!is_text_only(chat)) return;
  request.tokens = client.tokenize_chat(text);
  request.chat = std::move(text);
}

// Fills in `request`. If this returns early or throws, the kind so far is the cautious one.
void read_into(std::string_view route, const std::string& text, const LlamaClient& client,
               SlotRequest& request) {
  if (route.starts_with("/v1/")) route.remove_prefix(3);
  const bool is_completion = route == "/completion" || route == "/completions";
  request.is_messages = route == "/messages";
  const bool is_translated = request.is_messages || route == "/responses";
  if (!is_completion && !is_translated && route != "/chat/completions" && route != "/infill")
    return;
  const Json body = is_shallow(text) ? Json::parse(text) : Json();
  if (!body.is_object() || body.empty()) return;
  const Json translated = !is_translated        ? Json()
                          : request.is_messages ? chat_of_messages(body)
                                                : chat_of_responses(body);
  const Json& form = is_translated ? translated : body;
  const auto number = [](const Json& object, const char* key, double otherwise) {
    return object.contains(key) && object[key].is_number() ? object[key].get<double>() : otherwise;
  };
  if (number(form, "n", 1) > 1 || number(form, "n_cmpl", 1) > 1) return;
  const Json* prompt = is_completion ? &body.at("prompt") : nullptr;
  if (prompt != nullptr && is_list_of_prompts(*prompt)) {
    if (prompt->size() != 1) return;
    prompt = &prompt->front();
  }
  if (const double slot = number(form, "id_slot", number(body, "id_slot", -1)); slot != -1) {
    if (slot < 0 || slot > INT32_MAX) return;
    request.slot = static_cast<uint32_t>(slot);
  }
  request.kind = Kind::kOpaque;
  request.reuses_cache = form.value("cache_prompt", Json()) != false;
  if (!form.value("lora", Json()).empty() || route == "/infill") return;
  if (prompt == nullptr) {
    read_chat(form, is_translated ? form.dump() : text, client, request);
  } else if (!prompt->is_object()) {
    request.tokens = client.tokenize(*prompt);
  }
  if (!request.tokens.empty()) request.kind = Kind::kText;
}

}  // namespace

bool SlotRequest::concerns_slots(std::string_view route) {
  return std::ranges::none_of(kSlotlessRoutes,
                              [&](std::string_view end) { return route.ends_with(end); });
}

SlotRequest SlotRequest::read(std::string_view route, const std::string& body,
                              const LlamaClient& client) {
  SlotRequest request;
  // What is wrong with a request is for the server to say.
  const auto attempt = [](const auto& work) {
    try {
      work();
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kUnsupported) throw;
    } catch (const Json::exception&) {
      return;
    }
  };
  attempt([&] { read_into(route, body, client, request); });
  if (request.kind != Kind::kText) attempt([&] { client.tokenize(""); });
  return request;
}

// If the body has an `id_slot` already, the server takes the later of the two.
void pin_to_slot(std::string& body, uint32_t slot) {
  body.insert(body.rfind('}'), fmt::format(R"(,"id_slot":{})", slot));
}

std::vector<uint32_t> turn_boundaries(const SlotRequest& request, const LlamaClient& client) {
  const uint32_t last =
      std::max(static_cast<uint32_t>(request.tokens.size()), kTailTokens) - kTailTokens;
  if (request.chat.empty()) return {last};
  const Json chat = Json::parse(request.chat);
  // Templates rewrite the past in their own ways, so the server is shown both futures.
  const auto kept_by = [&](const Json& other) {
    return std::min(last, common_length(request.tokens, client.tokenize_chat(other.dump())));
  };
  Json continued = chat;
  if (chat["messages"].back()["role"] != "assistant")
    continued["messages"].push_back({{"role", "assistant"}, {"content", "\x01"}});
  continued["messages"].push_back({{"role", "user"}, {"content", "\x01"}});
  Json edited = chat;
  edited["messages"].back()["content"] = "\x01";
  // The last common token may merge with what an edit puts after it.
  return {kept_by(continued), std::max(kept_by(edited), 1U) - 1};
}

}  // namespace kvtrie
