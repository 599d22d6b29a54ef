#pragma once

#include "tools/http/http.h"
#include "tools/serve/scheduler/messages.h"

namespace kvtrie {

// A backend carries out the scheduler's actions on a server and an archive. Several threads call it
// at once, though never for the same slot, and `meet` runs alone. It logs its own
// trouble, and answers with an event that says so. A call ends soon after `is_abandoned` is true.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual Met meet(const Meet& meet, const Abandoned& is_abandoned) = 0;
  virtual Surveyed survey(const Abandoned& is_abandoned) = 0;
  virtual Found find(const Find& find) = 0;
  // `is_interrupted` is true once the scheduler has asked for that.
  virtual Moved move(const Move& move, const Abandoned& is_abandoned,
                     const Abandoned& is_interrupted) = 0;
  // This does not wait.
  virtual void note_use(const std::string& session) = 0;
  // Returns whether the server answers at all, within a few seconds.
  virtual bool is_responsive() = 0;
};

}  // namespace kvtrie
