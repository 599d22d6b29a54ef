#include "tools/serve/llama/server_traits.h"

#include <algorithm>

#include "tools/engine/server/slot_transfer.h"
#include "tools/serve/llama/media_prompts.h"

namespace kvtrie {
namespace {

// Some builds make no checkpoint within the first 64 tokens.
constexpr size_t kCheckpointedTokens = 72;

// Changes the last token of a prompt. A recurrent model can then reuse tokens only by a checkpoint.
bool finds_checkpoint(const LlamaClient& client) {
  std::vector<Token> tokens(kCheckpointedTokens, kSampleTokens[0]);
  client.prefill(0, tokens, false);
  tokens.back() = kSampleTokens[1];
  return client.prefill(0, tokens, true) != 0;
}

}  // namespace

ServerTraits ServerTraits::probe(const LlamaClient& client, SlotFolder& folder, ServerProps props,
                                 ServedModel model) {
  ServerTraits traits{.props = std::move(props), .model = std::move(model)};
  const uint32_t slots = traits.props.slots;
  const auto erase_all = [&] {
    for (uint32_t slot = 0; slot < slots; ++slot) client.erase(slot);
  };
  std::optional<Import> import;
  const auto save_sample = [&](SlotFile& file) {
    import = save_slot(client, 0, file);
    traits.sample_bytes = file.file().size();
  };
  erase_all();
  client.prefill(0, kSampleTokens, false);
  // Nothing tells the size of this first file, so it claims no room.
  folder.try_memory(0, save_sample);
  if (!import) save_sample(*folder.create(0));
  if (!import || !import->llama)
    fail(ErrorKind::kUnsupported, "the server keeps no tokens in its slots");
  traits.sample = std::move(*import->llama);
  const LlamaBody& body = traits.sample.body;
  traits.model.check_fit(traits.sample);
  const bool is_recurrent = std::ranges::any_of(body, &LlamaSection::recurrent);
  const bool rewinds = can_rewind(traits.sample);
  ServerBehaviour& behaviour = traits.behaviour = {
      .slots = slots,
      .context_tokens = traits.props.context_tokens,
      .shared_cells = slots > 1 && body.front().streams == 1 ? traits.props.context_tokens : 0,
      .rewinds = rewinds,
      .is_recurrent = is_recurrent,
      .makes_checkpoints = !rewinds,
      .saves_checkpoints = saves_checkpoints(traits.sample),
      .shows_slots = traits.props.shows_slots};
  // This follows `server_prompt::get_reuse`, whose threshold is 0 below that length.
  if (behaviour.saves_checkpoints && !is_recurrent && body.size() == 2)
    behaviour.min_unaided_reuse = rewinds ? 0 : traits.model.window;
  if (behaviour.shows_slots) {
    const std::vector<SlotReport> reports = client.slot_reports();
    behaviour.shows_tokens = !reports.empty() && reports.front().tokens == kSampleTokens.size();
    client.erase(0);
    // Some builds count the tokens of the last request, and not those that the slot holds.
    behaviour.shows_tokens = behaviour.shows_tokens && client.slot_reports().at(0).tokens == 0;
    client.prefill(0, kSampleTokens, false);
  }
  if (slots > 1) {
    // Left to itself, the server would not take the slot that it used last.
    client.send_message(0);
    behaviour.pins_messages = client.erase(0) > kSampleTokens.size();
    for (const uint32_t slot : {0U, 1U}) client.prefill(slot, kSampleTokens, false);
    behaviour.empties_idle_slots = client.erase(0) == 0;
  }
  if (is_recurrent) behaviour.makes_checkpoints = finds_checkpoint(client);
  if (!traits.sample.packed_tokens || !(traits.props.sees || traits.props.hears)) {
    traits.model.projector.clear();
  } else if (traits.model.projector.empty()) {
    traits.model.projector = observe_projector(client, traits.props);
  }
  erase_all();
  return traits;
}

// A prompt is pushed out of the slots by others, and is then sent again with one more token.
bool ServerTraits::has_own_cache(const LlamaClient& client) const {
  const auto run = [&](uint32_t number, size_t tokens) {
    return client.prefill(std::nullopt,
                          std::vector(tokens, kSampleTokens[0] + static_cast<Token>(number)), true);
  };
  const auto erase_all = [&] {
    for (uint32_t slot = 0; slot < props.slots; ++slot) client.erase(slot);
  };
  for (uint32_t number = 0; number <= props.slots; ++number) run(number, kCheckpointedTokens);
  erase_all();
  const bool has_kept = run(0, kCheckpointedTokens + 1) != 0;
  erase_all();
  return has_kept;
}

}  // namespace kvtrie
