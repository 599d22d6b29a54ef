#pragma once

#include "tools/engine/server/llama_client.h"
#include "tools/engine/server/slot_folder.h"

namespace kvtrie {

// This is a slot of a server, for as long as one step takes.
struct HeldSlot {
  const LlamaClient& client;
  uint32_t id = 0;
  bool is_new = false;  // It may not hold what the last step left there.
};

// This is how an engine gets at a server, which may be its own or may have other work to do.
class ServerAccess {
 public:
  virtual ~ServerAccess() = default;

  // Waits for a slot, and runs `step` with it. A step runs at most one batch, since between two
  // steps the slot may be taken away.
  virtual void with_slot(const std::function<void(const HeldSlot&)>& step) = 0;
  // Returns a file in the server's slot folder that may grow to that size. Throws if there is no
  // room.
  virtual std::shared_ptr<SlotFile> create_file(uint64_t bytes) = 0;
  // A server that kvtrie starts can be given any context, and any other has just the one.
  virtual bool has_fixed_context() const { return true; }
  virtual void open_context(const ContextOptions& /*options*/) {}
};

}  // namespace kvtrie
