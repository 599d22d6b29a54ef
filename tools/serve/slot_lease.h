#pragma once

#include "tools/serve/llama/reply_scanner.h"
#include "tools/serve/stations.h"

namespace kvtrie {

// A lease holds an admitted request's slot until the reply ends, in whichever way. It then gives
// the slot back, logs the request, and adds it to the totals.
class SlotLease {
 public:
  struct Terms {
    Stations::Visit station;
    std::shared_ptr<const SlotRequest> request;
    Dispatch dispatch;
    std::string route;
    int64_t arrived_ns = 0;
  };

  SlotLease(Terms terms, const SlotStore& store) : terms_(std::move(terms)), store_(store) {}
  ~SlotLease();
  SlotLease(const SlotLease&) = delete;
  SlotLease& operator=(const SlotLease&) = delete;

  // The slot is given back before a client sees the last event, at which it may send its next turn.
  void scan(std::string_view piece, int status);

  // `status` is 0 if the reply broke off.
  void end(int status);

 private:
  void log(const Station& station, int status) const;
  ServingTotals totals() const;

  Terms terms_;
  SlotStore store_;
  ReplyScanner scanner_;
  Clock::time_point sent_at_ = Clock::now();
  std::optional<Clock::duration> first_piece_after_;
};

}  // namespace kvtrie
