#include "tools/engine/server/completions.h"

#include <nlohmann/json.hpp>

#include "codec/error.h"

namespace kvtrie {
namespace {

using Json = nlohmann::ordered_json;

// On SmolLM2 this many tokens have about 95% of the mass.
constexpr int kListedTokens = 128;
// A bias of this size outweighs any logit. It changes the draw, and not the listed probabilities.
constexpr int kForcingBias = 1000;

Json request_for(const HeldSlot& slot, const SlotPrompt& prompt) {
  return {{"prompt", std::vector(prompt.tokens.begin(), prompt.tokens.end())},
          {"id_slot", slot.id},
          {"cache_prompt", prompt.held != 0},
          {"n_cache_reuse", 0}};
}

Json complete(const HeldSlot& slot, const SlotPrompt& prompt, Token drawn, int listed) {
  Json body = request_for(slot, prompt);
  body.update({{"n_predict", 1},
               {"temperature", 0},
               {"samplers", Json::array({"temperature"})},
               {"logit_bias", Json::array({Json::array({drawn, kForcingBias})})},
               {"n_probs", listed},
               {"response_fields", Json::array({"timings", "completion_probabilities"})}});
  Json reply = slot.client.call("/completion", body.dump());
  const size_t reused = reply.value(Json::json_pointer("/timings/cache_n"), size_t{0});
  if (prompt.must_reuse && reused != prompt.held) {
    fail(ErrorKind::kUnsupported,
         "the server went on from {} of the {} tokens in its slot; another client may have taken "
         "the slot, or this build cannot continue a restored window",
         reused, prompt.held);
  }
  return reply;
}

// JSON has a null for what is not finite.
float log_probability_of(const Json& entry) {
  const Json& value = entry.at("logprob");
  return value.is_number() ? value.get<float>() : NAN;
}

}  // namespace

void run_prompt(const HeldSlot& slot, const SlotPrompt& prompt, Token drawn) {
  complete(slot, prompt, drawn, 0);
}

LikeliestTokens predict_after(const HeldSlot& slot, const SlotPrompt& prompt, Token drawn) {
  const Json reply = complete(slot, prompt, drawn, kListedTokens);
  const Json::json_pointer place("/completion_probabilities/0");
  if (!reply.contains(place / "top_logprobs" / 0))
    fail(ErrorKind::kUnsupported, "the server gives no probabilities of its tokens");
  LikeliestTokens result{.next_log_probability = log_probability_of(reply[place])};
  for (const Json& entry : reply[place]["top_logprobs"])
    result.listed.emplace_back(entry.at("id"), log_probability_of(entry));
  return result;
}

StreamedReply stream_reply(const HeldSlot& slot, const SlotPrompt& prompt,
                           const SamplingOptions& options, uint32_t most,
                           const std::function<void(std::string_view)>& on_text) {
  Json body = request_for(slot, prompt);
  body.update({{"n_predict", most},
               {"stream", true},
               {"temperature", options.temperature},
               {"top_k", options.top_k},
               {"top_p", options.top_p},
               {"min_p", options.min_p},
               {"repeat_penalty", options.repeat_penalty},
               {"repeat_last_n", options.repeat_last_n},
               {"seed", options.seed},
               {"ignore_eos", options.ignore_end}});
  StreamedReply reply;
  size_t last_sent = 0;
  bool has_ended = false;
  slot.client.stream("/completion", body.dump(), [&](const Json& event) {
    if (event.contains("error")) {
      // Some builds end so when the last token is half a character.
      if (event["error"].value("message", "").find("parse") == std::string::npos)
        fail(ErrorKind::kUnsupported, "the server cannot generate: {}",
             event["error"].value("message", ""));
      reply.drawn = most;
      has_ended = true;
      return;
    }
    reply.drawn = event.value("tokens_predicted", reply.drawn);
    has_ended = event.value("stop", false);
    if (has_ended) return;
    for (const Token token : event.at("tokens")) reply.tokens.push_back(token);
    last_sent = reply.drawn;
    on_text(event.value("content", ""));
  });
  if (!has_ended) fail(ErrorKind::kIo, "the server broke off its reply");
  reply.has_last = !reply.tokens.empty() && last_sent == reply.drawn;
  return reply;
}

}  // namespace kvtrie
