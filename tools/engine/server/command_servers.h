#pragma once

// A command that runs its model in a server either starts one of its own, or uses one that runs.

#include "tools/engine/server/server_access.h"

namespace kvtrie {

struct ServerLaunch {
  // Returns the whole command that starts a server with that context, port and slot folder.
  std::function<std::vector<std::string>(const ContextOptions&, int port,
                                         const std::filesystem::path&)>
      command;
  // The server starts with this context if it is needed before any is opened.
  ContextOptions first_context;
  // Returns whether a server with a context of `larger` tokens computes what one of `size` would.
  std::function<bool(uint32_t size, uint32_t larger)> may_stand_in;
  std::string route_prefix;
  HttpHeaders credentials;
  std::optional<std::filesystem::path> slot_folder;
  bool shows_log = false;
};

// The server listens on the loopback address. It is started when it is first needed, and again
// whenever another context is. Both of these end their calls once `is_abandoned` is true.
std::shared_ptr<ServerAccess> start_server(ServerLaunch launch, Abandoned is_abandoned);
// This takes the server's last slot, whatever that holds, and leaves it empty.
std::shared_ptr<ServerAccess> use_running_server(const LlamaClient& client,
                                                 const std::filesystem::path& slot_folder,
                                                 Abandoned is_abandoned);

}  // namespace kvtrie
