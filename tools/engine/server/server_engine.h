#pragma once

// server/ runs a model in a stock llama-server, of any build and on any device, through its public
// routes and its slot files:
//
//   server_engine   is the Engine, which holds its sequence in one slot;
//   completions     has the requests by which it runs tokens, and disguise hides a trial's rows;
//   server_access   is how it gets that slot, and command_servers has the two ways of the commands;
//   llama_client    calls the server's routes: properties, tokenizing, and slot actions;
//   server_process  runs the server as a child process;
//   slot_folder     finds room for slot files, and slot_transfer has the server write or read one;
//   slot_sample     tells how a server lays those files out.
//
// The proxy in tools/serve uses the last five too, and lends the engine a slot while it is idle. So
// the slot may be taken away between any two batches. The engine remembers the last state that it
// loaded and the tokens since, and runs those again, so its callers never notice.

#include "tools/engine/server/server_access.h"
#include "tools/library/model_spec.h"

namespace kvtrie {

// The model must be a GGUF file, and must outlive the engine.
std::unique_ptr<Engine> make_server_engine(std::shared_ptr<ServerAccess> access,
                                           const ModelSpec& model);

}  // namespace kvtrie
