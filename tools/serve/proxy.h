#pragma once

// `kvtrie serve` is a reverse proxy in front of llama-server. The server keeps the KV cache of a
// conversation in one of a few *slots*, and can save a slot to a file and restore it. The proxy
// keeps those files in an archive, so that no prompt is prefilled twice, even after a restart.
//
// The parts, from the outside in:
//
//   Proxy         answers a client, and passes the server's reply through;
//   SlotKeeper    is the scheduler: it decides which slot a request gets, and when slots are saved;
//   SlotMover     carries out one save or restore, and checks it;
//   Slot          is what the proxy believes that one of the server's slots holds;
//   SessionStore  is the archive as the proxy uses it: lookup, commit and the size limit;
//   Supervisor    runs llama-server, unless the user does;
//   Counters      holds the log and the metrics;
//   llama/        knows llama-server's routes, request bodies, slot files and quirks;
//   http/         is the HTTP client and server.
//
// The life of a request, all on the thread of its connection:
//
//   1. Proxy::answer passes it straight on if it cannot touch a slot.
//   2. SlotRequest::read has the server tokenize the prompt, with the client's own credentials. If
//      the server refuses those, the request is passed on and nothing else is done for it.
//   3. SlotKeeper::admit waits for the scheduler's lock and for a free slot. It saves whatever the
//      request would overwrite, and restores the longest stored prefix of the prompt if that is
//      quicker than prefilling it.
//   4. The request goes to the server with `id_slot` added. The reply is streamed back, and
//      ReplyCounts notes its token counts on the way.
//   5. However the reply ends, SlotKeeper::finish is called, and the next holder of the lock
//      updates the Slot. The slot is saved later: once it is idle, before it is reused, or at exit.
//
// Invariants:
//
//   - A client gets the server's own bytes, and `id_slot` is the only change to its request.
//   - Trouble with the archive costs a warning and a plain prefill, never a reply.
//   - The server compares tokens itself, so a wrong belief about a slot's tokens costs only time.
//     It does not check rows, so the proxy does that before every restore (llama/row_check.h).
//   - Only the holder of the scheduler's lock touches the slots' state or the archive. The lock is
//     given out in order of arrival, and is not held while a reply is generated.
//   - A slot that is running a request is never saved, restored or erased.

#include "tools/serve/slot_keeper.h"

namespace kvtrie {

// Answers a client with the server's own reply, after preparing a slot for the request. Any thread
// may call it.
class Proxy {
 public:
  Proxy(HttpAddress upstream, SlotKeeper& keeper, Counters& counters)
      : upstream_(std::move(upstream)), keeper_(keeper), counters_(counters) {}

  // Returns status 503 if the server cannot be reached.
  HttpReply answer(HttpRequest request);

 private:
  class SlotLease;

  HttpReply answer_in_slot(HttpRequest request, std::string_view route);
  HttpReply metrics(const HttpRequest& request);

  HttpAddress upstream_;
  SlotKeeper& keeper_;
  Counters& counters_;
};

}  // namespace kvtrie
