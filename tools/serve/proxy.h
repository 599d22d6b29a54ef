#pragma once

// `kvtrie serve` is a reverse proxy in front of llama-server. The server keeps the KV cache of a
// conversation in one of a few *slots*, and can save a slot to a file and restore it. The proxy
// keeps those files in an archive, so that no prompt is prefilled twice, even after a restart.
//
// The parts, from the outside in:
//
//   service.h   puts the parts together, and runs them until the end;
//   Proxy       answers a client, and passes the server's reply through;
//   Stations    has a Station for each running model, and saves one before a router unloads it;
//   Executor    feeds a station's scheduler its events, and has its actions carried out;
//   scheduler/  decides which slot a request gets, and when slots are saved and restored;
//   Backend     is what carries those actions out, and llama/ has the one for llama-server;
//   store/      is the archive as the proxy uses it: lookup, storing and the size limit;
//   training/   trains the lossy codec while the server is idle;
//   Supervisor  runs llama-server, unless the user does;
//   ProxyFile   is how `forget`, and other proxies of the archive, reach this one;
//   Dashboard   guards the page that shows the archive;
//   Counters    holds the log and the metrics.
//
// tools/http has the HTTP client and server, with the limits on connections and memory.
//
// The life of a request, on the thread of its connection:
//
//   1. Before its body is read, the server is asked for its properties with the client's own
//      credentials. If it refuses those, the client gets that answer.
//   2. A request that cannot touch a slot is passed straight on. For any other, the server
//      tokenizes the prompt.
//   3. The request waits in the scheduler's queue. The slot that it would overwrite is saved, and
//      the longest stored prefix of its prompt is restored if that is quicker than prefilling it.
//   4. It goes to the server, usually with `id_slot` added. The reply is streamed back, and its
//      token counts are noted on the way.
//   5. However the reply ends, the scheduler hears of it. The slot is saved later: once it is idle,
//      before it is reused, or at exit.
//
// Invariants:
//
//   - A client gets the server's own bytes, and `id_slot` is the only change to its body.
//   - Trouble with the archive costs a warning and a plain prefill, never a reply.
//   - The server compares tokens itself, so a wrong belief about a slot's tokens costs only time.
//     It does not check rows, so the proxy does that for any that it did not compute itself
//     (llama/row_check.h).

#include "tools/serve/client_keys.h"
#include "tools/serve/dashboard.h"
#include "tools/serve/stations.h"

namespace kvtrie {

struct ProxyOptions {
  HttpAddress upstream;
  // Otherwise the network reaches the server's tools only if the server demands a key.
  bool allows_unauthenticated_tools = false;
  bool isolates_keys = false;
  Dashboard* dashboard = nullptr;
};

// Answers a client with the server's own reply, after preparing a slot for the request. Any thread
// may call it.
class Proxy {
 public:
  Proxy(ProxyOptions options, Stations& stations, const SlotStore& store);

  // Looks at the server before any client has, and throws if it is set up wrongly. One that is
  // away, or wants a key, is met at the first request that it accepts. Until this has ended,
  // clients hear that the model is loading.
  void attach(const Abandoned& is_stopping);

  // Returns the limits that this process's memory and descriptors allow.
  HttpServer::Limits limits();
  // Returns status 503 if the server cannot be reached.
  HttpReply answer(HttpRequest& request, const HttpServer::ReadBody& read_body);

 private:
  // This is what the server says before a request is sent.
  struct ServerCheck {
    std::optional<HttpReply> refusal;
    std::optional<ServerProps> props;
  };

  ServerCheck check_server(const HttpRequest& request, const LlamaClient& client);
  bool must_check_server(const HttpRequest& request, std::string_view route) const;
  bool exposes_tools(const HttpRequest& request, std::string_view route) const;
  HttpReply answer_for_router(HttpRequest& request, std::string_view route,
                              const LlamaClient& router, std::optional<ServerProps> props);
  HttpReply answer_in_slot(HttpRequest& request, std::string_view route,
                           const Stations::Visit& station, const LlamaClient& client,
                           const std::optional<ServerProps>& props);
  HttpReply pass_on(HttpRequest& request, std::string_view route);
  HttpReply metrics(HttpRequest& request);

  ProxyOptions options_;
  Stations& stations_;
  SlotStore store_;
  Counters& counters_;
  KnownKeys keys_;
  std::atomic<bool> is_attached_ = false;
  std::atomic<bool> is_router_ = false;
  MemoryBudget budget_;
  std::atomic<Clock::time_point> checked_at_;
};

}  // namespace kvtrie
