#pragma once

#include "codec/model/portable_model.h"

namespace kvtrie {

// Holds the K and V that a pass attends to, in panels, and the attention over them (spec/model.md).
class Attention {
 public:
  explicit Attention(PortableModel& model);

  // These store whole rows from `position` on, and overwrite `rows`.
  void put_keys(uint32_t layer, uint32_t position, std::span<float> rows);
  void put_values(uint32_t layer, uint32_t position, std::span<float> rows);

  // Replaces each row of queries, the first of which is at `position`, by the result of attending
  // to the positions up to its own.
  void attend(uint32_t layer, uint32_t position, std::span<float> queries);

 private:
  struct Head {
    AlignedVector<uint16_t> keys;                 // a panel for each 32 positions
    std::vector<AlignedVector<uint16_t>> values;  // a panel for each 32 channels
  };

  std::span<const uint16_t> patterns_of(std::span<float> rows);
  void attend_some(const Head& head, size_t position, size_t tokens, float* queries,
                   Scratch<float>& space) const;

  PortableModel& model_;
  const ModelShape& shape_;
  std::vector<Head> heads_;  // by layer
  Scratch<uint16_t> patterns_;
  std::vector<Scratch<float>> spaces_;  // by thread
};

}  // namespace kvtrie
