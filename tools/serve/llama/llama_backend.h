#pragma once

#include "tools/serve/backend.h"
#include "tools/serve/llama/slot_mover.h"

namespace kvtrie {

struct LlamaBackendOptions {
  HttpAddress upstream;
  // Identifies the server's model from the files that it names. Throws if that cannot be done.
  std::function<ServedModel(const std::string& path, const std::vector<Adapter>&,
                            uint32_t context_tokens)>
      identify;
  // Returns how many cells that many slots share, if the server's flags tell, or else 0.
  std::function<uint32_t(uint32_t slots)> shared_cells;
  std::optional<uint32_t> min_chunk;  // This is its --cache-reuse, if its flags are known.
};

// This is the backend for a stock llama-server and an archive.
class LlamaBackend final : public Backend {
 public:
  LlamaBackend(LlamaBackendOptions options, const SlotStore& store);

  // Does what `meet` does, but throws if the server's slots cannot be cached.
  Met attach(const Abandoned& is_abandoned);
  // The proxy's own calls use the credentials that the server accepted last.
  void use_credentials_of(const LlamaClient& client);
  // Returns a text that changes when another server process answers, or an adapter's scale changes.
  std::string signature_of(const ServerProps& props, const LlamaClient& client);

  Met meet(const Meet& meet, const Abandoned& is_abandoned) override;
  Surveyed survey(const Abandoned& is_abandoned) override;
  Found find(const Find& find) override;
  Moved move(const Move& move, const Abandoned& is_abandoned,
             const Abandoned& is_interrupted) override;
  void note_use(const std::string& session) override { store_.archivist.note_use(session); }
  bool is_responsive() override;

 private:
  void probe(const LlamaClient& client, const std::string& known_signature, Met& met);
  LlamaClient client(const Abandoned& is_abandoned);
  std::shared_ptr<const ServerTraits> server();

  LlamaBackendOptions options_;
  SlotStore store_;
  std::atomic<bool> has_adapters_ = false;
  std::mutex mutex_;
  LlamaClient client_;
  std::shared_ptr<const ServerTraits> server_;
};

}  // namespace kvtrie
