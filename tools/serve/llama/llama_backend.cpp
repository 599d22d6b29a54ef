#include "tools/serve/llama/llama_backend.h"

namespace kvtrie {

LlamaBackend::LlamaBackend(LlamaClient client, LlamaBackendOptions options, const SlotStore& store)
    : options_(std::move(options)), store_(store), client_(std::move(client)) {}

void LlamaBackend::use_credentials_of(const LlamaClient& client) {
  const std::scoped_lock lock(mutex_);
  client_ = client.until({});
}

LlamaClient LlamaBackend::client(const Abandoned& is_abandoned) {
  const std::scoped_lock lock(mutex_);
  return client_.until(is_abandoned);
}

std::shared_ptr<const ServerTraits> LlamaBackend::server() {
  const std::scoped_lock lock(mutex_);
  return server_;
}

std::string LlamaBackend::signature_of(const ServerProps& props, const LlamaClient& client) {
  std::string signature = fmt::format("{} {} {} {} {}", props.marker, props.build, props.slots,
                                      props.context_tokens, props.model_path);
  std::error_code ignored;
  if (props.marker.empty())
    signature += fmt::format(
        " {}",
        std::filesystem::last_write_time(props.model_path, ignored).time_since_epoch().count());
  for (const Adapter& adapter : has_adapters_ ? client.adapters() : std::vector<Adapter>())
    signature += fmt::format(" {}", adapter.scale);
  return signature;
}

void LlamaBackend::probe(const LlamaClient& client, const std::string& known_signature, Met& met) {
  const ServerProps props = client.props();
  met_model_ = std::filesystem::path(props.model_path).filename().string();
  met.signature = signature_of(props, client);
  met.is_known = met.signature == known_signature;
  if (met.is_known) return;
  store_.finder.accept_all();
  if (props.slots == 0) fail(ErrorKind::kUnsupported, "the server has no slots");
  const std::vector<Adapter> adapters = client.adapters();
  has_adapters_ = !adapters.empty();
  met.signature = signature_of(props, client);
  ServedModel model = options_.server.identify(props.model_path, adapters, props.context_tokens);
  // A slot may hold the rows of other adapters, or an unknown client's, and its file's size is not
  // known in advance.
  const bool saves_existing = options_.upstream_name && !std::filesystem::exists(privacy_mark()) &&
                              !has_adapters_ && !options_.isolates_keys &&
                              !store_.archivist.is_bounded() &&
                              !store_.finder.is_tainted(checksum_of(bytes_of(met.signature)));
  for (uint32_t slot = 0; saves_existing && slot < props.slots; ++slot)
    SlotMover::save_existing(client, slot, model, store_);
  met.has_emptied_slots = true;
  ServerTraits traits = ServerTraits::probe(client, store_.folder, props, std::move(model));
  if (options_.isolates_keys && traits.has_own_cache(client)) {
    fail(ErrorKind::kInvalidArgument,
         "the server keeps every client's prompts in its own memory; --isolate keys needs it to "
         "have --cache-ram 0");
  }
  traits.signature = met.signature;
  must_check_saves_ = options_.isolates_keys || has_adapters_;
  if (options_.upstream_name) {
    std::error_code ignored;
    std::filesystem::remove(privacy_mark(), ignored);
    store_.archivist.record({.upstreams = {{checksum_of(bytes_of(met.signature)), false}}});
  }
  ServerBehaviour& behaviour = traits.behaviour;
  behaviour.has_adapters = has_adapters_;
  behaviour.min_chunk = options_.server.min_chunk;
  if (behaviour.shared_cells != 0)
    behaviour.shared_cells =
        std::max(behaviour.shared_cells, options_.server.shared_cells(props.slots));
  // The scheduler has no copies of those slots, so their sessions must be there to be found.
  store_.archivist.wait_until_stored();
  const std::string line = fmt::format(
      "caching {} slot(s) of {}, as ggsq {}{}", props.slots, traits.model.identity.describe(),
      traits.sample.version,
      behaviour.empties_idle_slots ? "; the server empties idle slots, which --no-cache-idle-slots "
                                     "would spare the saves for"
                                   : "");
  if (store_.counters.is_news(line)) store_.counters.note(line);
  met.server = behaviour;
  const std::scoped_lock lock(mutex_);
  server_ = std::make_shared<const ServerTraits>(std::move(traits));
}

// This empty file is there from a private request until the slots have next been emptied.
std::filesystem::path LlamaBackend::privacy_mark() const {
  return store_.folder.path() / fmt::format("kvtrie-{:016x}.private",
                                            checksum_of(bytes_of(options_.upstream_name.value())));
}

void LlamaBackend::note_private_request() {
  must_check_saves_ = true;
  if (options_.upstream_name && !std::filesystem::exists(privacy_mark()))
    local_file_system().create(privacy_mark())->publish(true);
}

void LlamaBackend::leave_nothing_private() try {
  std::error_code ignored;
  if (!options_.upstream_name || !std::filesystem::exists(privacy_mark(), ignored)) return;
  erase_slots(client({}));
  std::filesystem::remove(privacy_mark(), ignored);
} catch (const Error&) {
  return;  // The mark stays for the next proxy.
}

void erase_slots(const LlamaClient& client) {
  for (uint32_t slot = client.props().slots; slot > 0; --slot) client.erase(slot - 1);
}

// A router starts the same model at another port each time, so the line is told once for a model.
void LlamaBackend::tell_of_uncached(const std::exception& error) {
  Counters& counters = store_.counters;
  if (!counters.is_news("uncached " + met_model_)) return;
  counters.warn(fmt::format("nothing is cached{}, and its requests are {}: {}",
                            met_model_.empty() ? "" : " of " + met_model_,
                            options_.isolates_keys ? "refused" : "passed on",
                            counters.explain(error.what(), remedy_of(error))));
}

Met LlamaBackend::attach(const Abandoned& is_abandoned) {
  Met met;
  try {
    probe(client(is_abandoned), {}, met);
  } catch (const Error& error) {
    // A server that has no slot folder says so by the flag's name, and its user can mend that.
    if (error.kind() != ErrorKind::kUnsupported || met.signature.empty() ||
        std::string_view(error.what()).find("--slot-save-path") != std::string_view::npos)
      throw;
    tell_of_uncached(error);
  }
  return met;
}

Met LlamaBackend::meet(const Meet& meet, const Abandoned& is_abandoned) {
  Met met;
  store_.counters.attempt("nothing is cached", [&] {
    try {
      probe(client(is_abandoned), meet.known_signature, met);
    } catch (const Error& error) {
      // These errors may pass, so the probe is repeated. Any other would recur with this server.
      if (error.kind() != ErrorKind::kIo && error.kind() != ErrorKind::kInterrupted &&
          error.kind() != ErrorKind::kCorrupt)
        return tell_of_uncached(error);
      met.signature.clear();
      throw;
    }
  });
  return met;
}

Surveyed LlamaBackend::survey(const Abandoned& is_abandoned) try {
  return {.slots = client(is_abandoned).slot_reports()};
} catch (const std::exception&) {
  return {};  // The requests that follow will tell of the trouble.
}

Found LlamaBackend::find(const Find& find) {
  Found found{.id = find.id};
  const std::span<const Token> prompt = find.request->tokens;
  // No cache holds logits, so the last token is always run.
  store_.counters.attempt("the archive was not searched", [&] {
    found.offer = store_.finder.find(*server(), prompt.first(prompt.size() - 1), find.least_tokens,
                                     find.request->key_tag);
  });
  return found;
}

Moved LlamaBackend::move(const Move& move, const Abandoned& is_abandoned,
                         const Abandoned& is_interrupted) {
  const std::shared_ptr<const ServerTraits> traits = server();
  const LlamaClient calls = client(is_abandoned);
  const bool saves = move.kind == Move::Kind::kSave || move.kind == Move::Kind::kSaveBoundaries;
  const bool lends = move.kind == Move::Kind::kLend;
  std::optional<Moved::Outcome> obstacle = Moved::Outcome::kFailed;
  store_.counters.attempt(fmt::format("slot {} was not {}", move.slot,
                                      saves   ? "saved"
                                      : lends ? "lent to the trainer"
                                              : "restored"),
                          [&] {
                            const ServerProps props =
                                move.kind != Move::Kind::kErase ? calls.props() : traits->props;
                            if (props.is_sleeping && (saves || lends)) {
                              obstacle = Moved::Outcome::kAsleep;
                            } else if (move.kind != Move::Kind::kErase &&
                                       signature_of(props, calls) != traits->signature) {
                              obstacle = Moved::Outcome::kOtherServer;
                            } else {
                              obstacle.reset();
                            }
                          });
  if (obstacle) {
    Moved moved{.slot = move.slot, .outcome = *obstacle, .content = move.content};
    if (move.kind == Move::Kind::kSaveBoundaries) moved.content.lacks_boundaries = false;
    return moved;
  }
  if (lends)
    return lend(move, calls, traits->signature, [&] { return is_interrupted() || is_abandoned(); });
  const auto is_same_server = [&] {
    return signature_of(calls.props(), calls) == traits->signature;
  };
  return SlotMover(*traits, calls, store_, move,
                   {.is_abandoned = is_abandoned,
                    .is_interrupted = is_interrupted,
                    .is_same_server = is_same_server,
                    .must_check_save = [this] { return must_check_saves_.load(); }})
      .run();
}

Moved LlamaBackend::lend(const Move& move, const LlamaClient& calls, const std::string& signature,
                         const Abandoned& should_end) {
  lender_.lend(calls, move.slot, signature, should_end);
  Moved moved{.slot = move.slot};
  // If the server has gone, so has the slot, and the trainer tells of that.
  try {
    calls.erase(move.slot);
    moved.outcome = Moved::Outcome::kDone;
  } catch (const Error&) {
    moved.outcome = Moved::Outcome::kFailed;
  }
  return moved;
}

bool LlamaBackend::is_responsive() try {
  client({}).ask_for_props();
  return true;
} catch (const Error&) {
  return false;
}

}  // namespace kvtrie
