#pragma once

// model/ runs a transformer of the Llama family without llama.cpp. An engine's results differ in
// their last bits between machines, so a decoder could not repeat a prediction that was made from
// them. This **portable** pass gives the same bits on every CPU, thread count and batch size;
// spec/model.md fixes its arithmetic.
//
//   weights.h           describes a model, and is the interface through which its weights are read;
//   portable_model.h    holds them as **panels** of 32 columns in f16, and multiplies by them;
//   attention.h         holds the K and V that a pass attends to;
//   forward_pass.h      takes a batch of tokens through the layers;
//   model_forecaster.h  predicts a cache's rows from its tokens, for the model codec;
//   token_coder.h       range-codes tokens under the model's probabilities.
//
// The pass need not equal the engine's. Its rows are only a prediction, against which the true rows
// are coded exactly, so a difference costs bytes and loses nothing.

#include <optional>

#include "codec/model/attention.h"
#include "codec/profile/strip_frame.h"

namespace kvtrie {

// Takes one sequence through a model. It goes layer by layer, and attends to whatever K and V its
// caller puts in, which need not be those that it computed.
class ForwardPass {
 public:
  struct LayerRows {
    std::span<float> keys;
    std::span<float> values;
  };

  explicit ForwardPass(PortableModel& model);

  PortableModel& model() { return model_; }
  Attention& attention() { return attention_; }

  // Begins a batch at `position`. Its tokens must be in the vocabulary, and `attention` must have
  // the positions before it.
  void begin(std::span<const Token> tokens, uint32_t position);
  // Returns the next layer's K and V, which are valid until the next call. `attention` must have
  // that layer's rows by then.
  LayerRows next_layer();

  // Runs a batch through all layers, attending to the rows that it computes itself.
  void run(std::span<const Token> tokens, uint32_t position);
  // Returns the logits of `count` tokens of the batch from `first` on, after `run`. Each row has
  // whole panels, and is valid until the next call.
  std::span<float> logits(size_t first, size_t count);

 private:
  void normalise_and_rotate(Part norm, std::span<float> rows);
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
