#pragma once

// This folder holds what the proxy knows about llama-server:
//
//   llama_backend  carries out the scheduler's actions, with the others here and with store/;
//   slot_mover     is its part that saves and restores one slot;
//   slot_lender    is its part that lends one to the trainer;
//   server_traits  finds out by experiment how one running server treats its slots;
//   server_guards  keeps the guards that the server has only when clients reach it directly;
//   slot_request   reads a client's request: which tokens it will run, and in how many slots;
//   chat_forms     rewrites the bodies of the other chat routes as chat completions;
//   media_prompts  tokenizes a prompt that has pictures or sound;
//   router         asks a router of several models what it holds, and has it load one;
//   reply_scanner  picks the token counts out of a reply as it streams by;
//   row_check      tells whether stored rows are those that this server would compute.
//
// The server is a stock one of any build, and is reached only through its public routes and its
// slot folder. So the proxy has no tokenizer and no chat template of its own, and asks the server.
// The calls themselves are in tools/engine/server, and the layout of a slot file in
// tools/formats/llama.

#include "tools/serve/backend.h"
#include "tools/serve/llama/slot_lender.h"
#include "tools/serve/llama/slot_mover.h"

namespace kvtrie {

// This is what the flags of a server say, as far as they are known.
struct ServerSettings {
  // Identifies the server's model from the files that it names. Throws if that cannot be done.
  std::function<ServedModel(const std::string& path, const std::vector<Adapter>&,
                            uint32_t context_tokens)>
      identify;
  // Returns how many cells that many slots share, if the server's flags tell, or else 0.
  std::function<uint32_t(uint32_t slots)> shared_cells;
  std::optional<uint32_t> min_chunk;  // This is its --cache-reuse, if its flags are known.
  Clock::duration save_idle{};        // This lies well below the time after which it sleeps.
};

struct LlamaBackendOptions {
  ServerSettings server;
  // This is set if the server was not started by this process, and may outlive it. It tells the
  // server from others that use its slot folder.
  std::optional<std::string> upstream_name;
  bool isolates_keys = false;
};

// Erases every slot of a server that is idle. Throws if that fails.
void erase_slots(const LlamaClient& client);

// This is the backend for a stock llama-server and an archive.
class LlamaBackend final : public Backend {
 public:
  LlamaBackend(LlamaClient client, LlamaBackendOptions options, const SlotStore& store);

  // Does what `meet` does, but throws if the server is set up wrongly, or cannot be reached.
  Met attach(const Abandoned& is_abandoned);
  // The proxy's own calls use the credentials that the server accepted last.
  void use_credentials_of(const LlamaClient& client);
  // Returns a text that changes when another server process answers, or an adapter's scale changes.
  std::string signature_of(const ServerProps& props, const LlamaClient& client);

  // Returns the server that was met last, or null.
  std::shared_ptr<const ServerTraits> server();
  SlotLender& lender() { return lender_; }

  // The server is about to get a request that is not to be stored, so no later proxy may save its
  // slots. Throws if that cannot be recorded.
  void note_private_request();
  // Erases the slots of a server that will outlive the proxy, if any may be private.
  void leave_nothing_private();
  // The server gets a request of which the scheduler does not know.
  void note_untracked_request() { must_check_saves_ = true; }
  // This has the credentials that the server accepted last.
  LlamaClient client(const Abandoned& is_abandoned);

  Met meet(const Meet& meet, const Abandoned& is_abandoned) override;
  Surveyed survey(const Abandoned& is_abandoned) override;
  Found find(const Find& find) override;
  Moved move(const Move& move, const Abandoned& is_abandoned,
             const Abandoned& is_interrupted) override;
  void note_use(const std::string& session) override { store_.archivist.note_use(session); }
  bool is_responsive() override;

 private:
  void probe(const LlamaClient& client, const std::string& known_signature, Met& met);
  std::filesystem::path privacy_mark() const;
  void tell_of_uncached(const std::exception& error);
  Moved lend(const Move& move, const LlamaClient& calls, const std::string& signature,
             const Abandoned& should_end);

  LlamaBackendOptions options_;
  SlotStore store_;
  SlotLender lender_;
  std::atomic<bool> has_adapters_ = false;
  std::atomic<bool> must_check_saves_ = false;
  std::string met_model_;  // This is the file of the server that is being met, once that is known.
  std::mutex mutex_;
  LlamaClient client_;
  std::shared_ptr<const ServerTraits> server_;
};

}  // namespace kvtrie
