// The serving record is what the proxy keeps across restarts, as a note of the archive (spec,
// "Notes"). It has counts and positions, and never a conversation's text.
#pragma once

#include "format/container/notes.h"

namespace kvtrie {

struct ServingTotals {
  uint64_t requests = 0;
  uint64_t prompt_tokens = 0;
  uint64_t reused_tokens = 0;  // The server did not prefill these, whoever had kept them.
  uint64_t restores = 0;
  uint64_t restored_tokens = 0;
  uint64_t restore_us = 0;
  // The prefill of this many tokens has been timed, which gives the model's rate.
  uint64_t timed_tokens = 0;
  uint64_t timed_us = 0;
  // This many of the restored tokens have been counted at that rate, and came to this time.
  uint64_t priced_tokens = 0;
  uint64_t saved_us = 0;

  ServingTotals& operator+=(const ServingTotals& more);
};

// A miss is a request that had to prefill what the archive had, or nearly had.
struct Miss {
  int64_t time_s = 0;
  uint64_t count = 1;  // This many requests have missed for the same reason.
  std::string model;
  std::string reason;
  // The latest of them parted from this session, or could not use it, after this many tokens.
  std::string session;
  uint32_t position = 0;
};

struct ServingRecord {
  struct Model {
    std::string name;
    ServingTotals totals;
  };

  std::map<uint64_t, Model> models;  // These are by the keys of their identities.
  std::vector<Miss> misses;          // The latest is last.
  // A server that kvtrie did not start outlives the proxy, and the next proxy saves what its slots
  // hold. So this lists the latest such servers by the hashes of their signatures, each with
  // whether it may hold what must not be stored.
  std::vector<std::pair<uint64_t, bool>> upstreams;

  // Throws if the content is malformed.
  static ServingRecord decode(ByteView content);
  Bytes encode() const;

  // A record that is missing or damaged counts as empty. `write` belongs in a transaction.
  static ServingRecord read(Archive& archive);
  void write(ArchiveWriter& archive) const;

  bool is_empty() const { return models.empty() && misses.empty() && upstreams.empty(); }
  ServingTotals totals() const;

  void add(const ServingRecord& later);
  // Counts the restored tokens that have not been yet, where the model's rate is known.
  void price_restores();
};

// Both belong in a transaction. The first follows the removal of sessions by their user, and the
// second is for an archive that takes another's place.
void record_removal(ArchiveWriter& archive, std::span<const std::string> names);
void copy_serving_record(Archive& from, ArchiveWriter& to);

}  // namespace kvtrie
