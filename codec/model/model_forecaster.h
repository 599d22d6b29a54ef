#pragma once

#include "codec/block_aids.h"
#include "codec/model/forward_pass.h"
#include "codec/predict/float_rows.h"

namespace kvtrie {

// Returns whether these planes are a K and a V for each of the model's layers, of types that it can
// predict.
bool fits_model(const ModelShape& model, std::span<const PlaneShape> planes);

// Makes the base of a segment of the `model` codec: the rows that the pass gives for its tokens.
// The pass attends to the cache's true rows, so no error of its own is carried along the sequence,
// and the rows before a segment need not be computed (spec/model.md).
class ModelForecaster {
 public:
  // Copies the cache's true rows of one plane, from a position on.
  using EarlierRows = std::function<void(size_t plane, uint32_t position, ByteSpan rows)>;

  // The planes must fit the model.
  ModelForecaster(PortableModel& model, std::span<const PlaneShape> planes, EarlierRows earlier);

  const ModelShape& shape() { return pass_.model().shape(); }
  // Notes that the earlier rows have changed from `position` on.
  void forget_from(uint32_t position);

  void begin_segment(std::span<const Token> tokens, RowOrigin origin, uint32_t layers);
  // For each plane of those layers in order, `predict` fills in the base, and then `accept` takes
  // the true rows.
  void predict(size_t plane, ByteSpan base);
  void accept(size_t plane, ByteView rows) { put(plane, origin_.position, rows); }

 private:
  void put(size_t plane, uint32_t position, ByteView rows);
  void transform(size_t plane, std::span<float> values);

  ForwardPass pass_;
  std::vector<PlaneShape> planes_;
  EarlierRows earlier_;
  FloatRows floats_;
  RowOrigin origin_;
  std::vector<uint32_t> known_;  // by plane: how many of the earlier rows the pass has
  ForwardPass::LayerRows computed_;
  Scratch<uint8_t> bytes_;
  Scratch<float> values_;
};

}  // namespace kvtrie
