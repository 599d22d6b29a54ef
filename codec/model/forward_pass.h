#pragma once

#include <optional>

#include "codec/model/attention.h"
#include "codec/profile/strip_frame.h"

namespace kvtrie {

// One sequence on its way through a model, in arithmetic that gives the same bits on every CPU,
// thread count and batch size (spec/model.md). It goes layer by layer, and attends to whatever K
// and V its caller puts in, which need not be those that it computed.
class ForwardPass {
 public:
  struct LayerRows {
    std::span<float> keys;
    std::span<float> values;
  };

  explicit ForwardPass(PortableModel& model);

  PortableModel& model() { return model_; }
  Attention& attention() { return attention_; }

  // A batch. Its tokens are in the vocabulary, and `attention` has the positions before it.
  void begin(std::span<const Token> tokens, uint32_t position);
  // Valid until the next call. `attention` must have this layer's rows by then.
  LayerRows next_layer();

  // A whole batch, which attends to its own rows.
  void run(std::span<const Token> tokens, uint32_t position);
  // After `run`, for some of the batch. Each row has whole panels. Valid until the next call.
  std::span<float> logits(size_t first, size_t count);

 private:
  void turn(Part norm, std::span<float> rows);
  void finish_layer();
  void add_to_state(Part part, std::span<const float> rows);
  std::span<float> product(Part part, Scratch<float>& store);

  PortableModel& model_;
  const ModelShape& shape_;
  Attention attention_;
  float rope_step_ = 0;
  uint32_t position_ = 0;
  size_t count_ = 0;
  std::optional<uint32_t> layer_;
  std::vector<Angle> angles_;  // by token and pair
  AlignedVector<float> state_;
  AlignedVector<float> normed_;
  Scratch<float> first_;
  Scratch<float> second_;
};

}  // namespace kvtrie
