#pragma once

#include "codec/train/sensitivity.h"
#include "format/container/archive.h"
#include "format/runtime/runtime.h"

namespace kvtrie {

// This is a model with a cache, as training on text needs it. Its sliding layers keep all their
// rows.
class TrainedModel {
 public:
  virtual ~TrainedModel() = default;

  // These two begin afresh, with room for `room` more tokens.
  virtual void start(size_t room) = 0;
  virtual void restore(Archive& archive, Runtime& runtime, const Session& session, size_t room) = 0;

  // All three append the tokens. The second gives the logits after each. The third takes a batch at
  // most, and gives the gradient of each plane for labels that are drawn at that temperature.
  virtual void append(std::span<const Token> tokens) = 0;
  virtual std::vector<float> predict(std::span<const Token> tokens) = 0;
  virtual std::vector<PlaneGradient> probe(std::span<const Token> tokens, float temperature) = 0;

  // Returns the cache as a file that an importer knows. It is valid until the next call.
  virtual ByteView save() = 0;

  virtual size_t batch_tokens() const = 0;
  virtual bool has_digit(Token token) const = 0;
  virtual Rotation rotation() const { return Rotation::kOff; }
};

}  // namespace kvtrie
