#include "tools/engine/server/slot_sample.h"

#include <algorithm>

namespace kvtrie {
namespace {

// These bound a cell's fields together with its token in the list, and the header of a tensor or
// a stream (spec/interchange.md).
constexpr uint64_t kMaxCellBytes = 28;
constexpr uint64_t kMaxHeaderBytes = 16;
constexpr uint32_t kFirstVersionWithCheckpoints = 4;

uint64_t most_bytes(const LlamaSection& section, uint32_t cells) {
  if (section.groups.empty()) return 0;
  if (section.recurrent) cells = 1;
  uint64_t bytes = cells * kMaxCellBytes + (section.streams + 4) * kMaxHeaderBytes;
  for (const auto* records : {&section.groups.front().keys, &section.groups.front().values}) {
    for (const TensorRecord& record : *records) bytes += kMaxHeaderBytes + cells * record.row_bytes;
  }
  return bytes;
}

}  // namespace

bool can_rewind(const LlamaState& sample) {
  return sample.body.size() == 1 && !sample.body.front().recurrent;
}

bool saves_checkpoints(const LlamaState& sample) {
  return sample.version >= kFirstVersionWithCheckpoints;
}

uint64_t most_slot_bytes(const LlamaState& sample, uint64_t sample_bytes, SlotExtent slot) {
  const auto [tokens, checkpoints, window] = slot;
  uint64_t bytes = sample.trailer_bodies.empty() ? 0 : sample_bytes;
  for (const LlamaSection& section : sample.body) {
    const bool is_checkpointed =
        (section.recurrent || &section != &sample.body.front()) && saves_checkpoints(sample);
    const uint64_t copies = is_checkpointed ? 1 + checkpoints : 1;
    bytes += copies * most_bytes(section, is_checkpointed && window != 0 ? std::min(tokens, window)
                                                                         : tokens);
  }
  if (sample.draft_body) {
    for (const LlamaSection& section : sample.trailer_bodies[*sample.draft_body])
      bytes += uint64_t{1 + (can_rewind(sample) ? 0 : checkpoints)} * most_bytes(section, tokens);
  }
  return bytes + uint64_t{tokens} * sizeof(Token);
}

}  // namespace kvtrie
