#include "tests/serve/fake_server.h"

#include <algorithm>
#include <numeric>

#include "format/session/token_index.h"

namespace kvtrie::test {
namespace {

constexpr uint32_t kSystemTokens = 100;
constexpr int kWeightsOfModel = 10;
constexpr int kProbeWeights = -kWeightsOfModel;

double share(size_t part, size_t whole) {
  return static_cast<double>(part) / static_cast<double>(whole);
}

// An opaque request's tokens are hidden from the proxy, and are kept in its outline here.
std::span<const Token> prompt_of(const SlotRequest& request) {
  return request.tokens.empty() ? request.outline : request.tokens;
}

}  // namespace

std::optional<uint32_t> FakeServer::select(const Task& task, bool& updates_cache) const {
  const std::span<const Token> prompt = prompt_of(*task.request);
  const std::optional<uint32_t> pin =
      task.request->is_messages && !behaviour_.pins_messages ? std::nullopt : task.pin;
  std::optional<uint32_t> best = pin;
  if (pin && slots_[*pin].is_busy) return std::nullopt;
  uint32_t most = 0;
  for (uint32_t id = 0; id < slots_.size(); ++id) {
    const uint32_t common = common_length(slots_[id].state.tokens, prompt);
    if (!slots_[id].is_busy && pin.value_or(id) == id && common > most &&
        share(common, prompt.size()) > 0.1)
      std::tie(best, most) = std::pair(id, common);
  }
  if (best) {
    const size_t held = slots_[*best].state.tokens.size();
    updates_cache = held != 0 && share(most, held) < 0.5;
    return best;
  }
  updates_cache = true;
  const auto age = [&](uint32_t id) {
    return std::pair(!slots_[id].state.tokens.empty(), slots_[id].task);
  };
  for (uint32_t id = 0; id < slots_.size(); ++id) {
    if (!slots_[id].is_busy && (!best || age(id) < age(*best))) best = id;
  }
  return best;
}

void FakeServer::remember(const FakeState& state) {
  const auto begins = [](const FakeState& longer, const FakeState& shorter) {
    return longer.weights == shorter.weights &&
           common_length(longer.tokens, shorter.tokens) == shorter.tokens.size();
  };
  if (!has_own_cache || state.tokens.empty() ||
      std::ranges::any_of(memory_, [&](const FakeState& old) { return begins(old, state); }))
    return;
  std::erase_if(memory_, [&](const FakeState& old) { return begins(state, old); });
  memory_.push_back(state);
}

void FakeServer::recall(FakeState& state, const Task& task) {
  const std::span<const Token> prompt = prompt_of(*task.request);
  uint32_t most = common_length(state.tokens, prompt);
  double kept = state.tokens.empty() ? -1 : share(most, state.tokens.size());
  auto best = memory_.end();
  for (auto old = memory_.begin(); old != memory_.end(); ++old) {
    const uint32_t common = common_length(old->tokens, prompt);
    const double keeps = share(common, old->tokens.size());
    if (old->weights == kWeightsOfModel * model_ + task.adapter && keeps >= 0.25 && keeps > kept &&
        common > most)
      std::tie(best, kept, most) = std::tuple(old, keeps, common);
  }
  if (best == memory_.end()) return;
  state = std::move(*best);
  memory_.erase(best);
}

uint32_t FakeServer::prefix_of(const FakeState& state, std::span<const Token> prompt) const {
  const uint32_t common = common_length(state.tokens, prompt.first(prompt.size() - 1));
  if (behaviour_.rewinds || common == state.tokens.size()) return common;
  uint32_t best = 0;
  for (const uint32_t checkpoint : state.checkpoints)
    best = std::max(best, checkpoint <= common ? checkpoint : 0);
  return best;
}

void FakeServer::empty_idle_slots() {
  for (Slot& slot : slots_) {
    if (behaviour_.empties_idle_slots && !slot.is_busy) remember(std::exchange(slot.state, {}));
  }
}

std::optional<FakeServer::Start> FakeServer::start(const Task& task) {
  bool updates_cache = false;
  const std::optional<uint32_t> id = select(task, updates_cache);
  if (!id) return std::nullopt;
  is_asleep_ = false;
  for (const Slot& any : slots_) starts_beside_probes += any.state.weights == kProbeWeights ? 1 : 0;
  Slot& slot = slots_[*id];
  FakeState& state = slot.state;
  const std::span<const Token> prompt = prompt_of(*task.request);
  if (updates_cache) {
    remember(state);
    recall(state, task);
  }
  // The server knows which adapters computed a slot, but not which model did.
  const int weights = kWeightsOfModel * model_ + task.adapter;
  if (state.weights % kWeightsOfModel != task.adapter) state = {};
  uint32_t reused = prefix_of(state, prompt);
  std::erase_if(state.checkpoints, [&](uint32_t checkpoint) { return checkpoint > reused; });
  if (behaviour_.rewinds && min_chunk_ != 0)
    reused += chunk_reuse(state.tokens, prompt, min_chunk_).tokens;
  reused = std::min<uint32_t>(reused, prompt.size() - 1);
  if (reused != 0 && state.weights != weights) ++wrong_replies;
  if (reused != 0 && state.key_tag != task.request->key_tag) ++replies_from_other_keys;
  for (const uint32_t checkpoint :
       {kSystemTokens, std::max(static_cast<uint32_t>(prompt.size()) - 4, reused)}) {
    if (!behaviour_.rewinds && checkpoint >= reused && checkpoint < prompt.size())
      state.checkpoints.push_back(checkpoint);
  }
  state.tokens.assign(prompt.begin(), prompt.end());
  state.tokens.insert(state.tokens.end(), task.reply.begin(), task.reply.end());
  state.weights = weights;
  state.key_tag = task.request->key_tag;
  state.is_private = !task.request->may_be_stored;
  has_run_private_ = has_run_private_ || state.is_private;
  slot.is_busy = true;
  slot.task = ++tasks_;
  empty_idle_slots();
  return Start{.slot = *id, .reused = reused};
}

bool FakeServer::is_idle() const { return std::ranges::none_of(slots_, &Slot::is_busy); }

void FakeServer::sleep() {
  slots_.assign(slots_.size(), {});
  memory_.clear();
  is_asleep_ = true;
}

void FakeServer::restart(bool with_other_model) {
  sleep();
  wake();
  ++process_;
  if (with_other_model) model_ = 1 - model_;
}

Met FakeServer::meet(const Meet& meet) {
  if (meet.known_signature == signature()) return {.signature = signature(), .is_known = true};
  for (Slot& slot : slots_) slot.state = {};
  is_asleep_ = false;
  met_process_ = process_;
  met_model_ = model_;
  return {.signature = signature(), .server = behaviour_};
}

Surveyed FakeServer::survey() const {
  Surveyed surveyed;
  for (const Slot& slot : slots_) {
    surveyed.slots.push_back({.is_busy = slot.is_busy, .task = slot.task});
    if (behaviour_.shows_tokens && slot.task >= 0)
      surveyed.slots.back().tokens = slot.state.tokens.size();
  }
  return surveyed;
}

Found FakeServer::find(const Find& find) const {
  Found found{.id = find.id};
  for (const auto& [name, stored] : archive_) {
    const uint32_t tokens =
        stored.model == met_model_ && stored.state.key_tag == find.request->key_tag
            ? prefix_of(stored.state, find.request->tokens)
            : 0;
    if (tokens >= (found.offer ? found.offer->tokens + 1 : find.least_tokens))
      found.offer = {.session = name, .tokens = tokens};
  }
  return found;
}

void FakeServer::save(const Move& move, Moved& moved) {
  FakeState state = slots_[move.slot].state;
  // A survey can mistake a loose request's slot, so the backend compares the tokens.
  const std::vector<Token>& expected = move.content.tokens;
  if ((behaviour_.has_adapters || has_run_private_) &&
      common_length(state.tokens, expected) < std::min(state.tokens.size(), expected.size()))
    state = {};
  moved.outcome = state.tokens.empty() ? Moved::Outcome::kEmpty : Moved::Outcome::kDone;
  if (state.tokens.empty()) return;
  if (state.weights != kWeightsOfModel * met_model_) ++wrong_sessions;
  if (state.is_private) ++private_sessions;
  if (!behaviour_.saves_checkpoints) state.checkpoints.clear();
  SlotContent& content = moved.content;
  content.tokens = state.tokens;
  content.max_tokens = state.tokens.size();
  content.is_unsaved = content.may_be_empty = false;
  content.session = std::to_string(++saves_);
  if (behaviour_.saves_checkpoints) {
    content.checkpoints = state.checkpoints;
    content.lacks_boundaries = false;
  }
  SlotContent& copy = moved.copies.emplace_back(content);
  copy.checkpoints = state.checkpoints;
  copy.lacks_boundaries = false;
  archive_[content.session] = {.model = met_model_, .state = std::move(state)};
}

void FakeServer::restore(const Move& move, Moved& moved) {
  const auto found = archive_.find(move.session);
  if (found == archive_.end()) return;
  FakeState state = found->second.state;
  if (!move.keeps_all_tokens) state.tokens.resize(prefix_of(state, move.request->tokens));
  state.checkpoints.clear();
  moved.content = {.tokens = state.tokens,
                   .max_tokens = static_cast<uint32_t>(state.tokens.size())};
  moved.content.key_tag = state.key_tag;
  moved.outcome = Moved::Outcome::kDone;
  ++restores;
  Slot& slot = slots_[move.slot];
  // Checking the rows runs a task.
  if (!move.copy || move.content.is_unsaved) {
    remember(slot.state);
    slot.task = ++tasks_;
    empty_idle_slots();
  }
  slot.state = std::move(state);
}

void FakeServer::probe(uint32_t slot) {
  if (is_asleep_ || process_ != met_process_) return;
  ++loans;
  slots_[slot] = {.is_busy = true, .task = ++tasks_};
  empty_idle_slots();
  slots_[slot].is_busy = false;
  slots_[slot].state = {.tokens = std::vector<Token>(kSystemTokens), .weights = kProbeWeights};
}

Moved FakeServer::move(const Move& move) {
  Moved moved{.slot = move.slot, .content = move.content};
  if (move.kind == Move::Kind::kErase || slots_[move.slot].state.weights == kProbeWeights) {
    slots_[move.slot].state = {};
    return {.slot = move.slot, .outcome = Moved::Outcome::kDone};
  }
  if (move.kind == Move::Kind::kSaveBoundaries) moved.content.lacks_boundaries = false;
  if (process_ != met_process_) {
    moved.outcome = Moved::Outcome::kOtherServer;
  } else if (move.kind == Move::Kind::kRestore) {
    is_asleep_ = false;
    restore(move, moved);
  } else if (is_asleep_) {
    moved.outcome = Moved::Outcome::kAsleep;
  } else if (move.kind == Move::Kind::kSave) {
    save(move, moved);
  }
  return moved;
}

void FakeServer::evict(std::mt19937_64& random) {
  std::erase_if(archive_, [&](const auto&) { return random() % 3 == 0; });
}

std::vector<Token> some_tokens(size_t count, std::mt19937_64& random) {
  std::vector<Token> tokens(count);
  std::ranges::generate(tokens, [&] { return static_cast<Token>(1000 + random() % 100000); });
  return tokens;
}

std::vector<Token> next_prompt(const std::vector<Token>& prompt, const std::vector<Token>& reply,
                               std::mt19937_64& random) {
  constexpr size_t kMessageTokens = 60;
  std::vector<Token> next = prompt;
  const uint64_t way = prompt.empty() ? 0 : random() % 10;
  if (way == 1) return next;
  if (way == 0) {
    next.resize(kSystemTokens);
    std::iota(next.begin(), next.end(), static_cast<Token>(random() % 2));
  } else if (way == 2) {
    next.resize(next.size() - kMessageTokens / 2);
  } else if (way == 3 && next.size() > kSystemTokens + 3 * kMessageTokens) {
    next.erase(next.begin() + kSystemTokens, next.begin() + kSystemTokens + kMessageTokens);
  } else if (way != 4) {
    next.insert(next.end(), reply.begin(), reply.end());
  }
  std::ranges::copy(some_tokens(kMessageTokens, random), std::back_inserter(next));
  return next;
}

ServerBehaviour random_behaviour(std::mt19937_64& random) {
  const auto one_in = [&](uint64_t count) { return random() % count == 0; };
  ServerBehaviour behaviour{.slots = 1 + static_cast<uint32_t>(random() % 4),
                            .context_tokens = 1 << 16};
  behaviour.is_recurrent = behaviour.makes_checkpoints = one_in(3);
  behaviour.rewinds = !behaviour.is_recurrent;
  behaviour.saves_checkpoints = !one_in(4);
  behaviour.pins_messages = behaviour.saves_checkpoints;
  behaviour.shows_slots = !one_in(5);
  behaviour.shows_tokens = behaviour.shows_slots && behaviour.saves_checkpoints;
  behaviour.empties_idle_slots = behaviour.slots > 1 && one_in(3);
  behaviour.shared_cells = behaviour.slots > 1 && one_in(3) ? 2000 : 0;
  behaviour.has_adapters = one_in(4);
  return behaviour;
}

}  // namespace kvtrie::test
