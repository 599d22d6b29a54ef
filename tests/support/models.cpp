#include "tests/support/models.h"

#include "tests/support/echoes.h"

namespace kvtrie::test {
namespace {

class MadeUpWeights final : public ModelWeights {
 public:
  MadeUpWeights(ModelShape shape, uint64_t seed, bool wild)
      : shape_(std::move(shape)), seed_(seed), wild_(wild) {}

  const ModelShape& shape() const override { return shape_; }

  void read_rows(Part part, uint32_t layer, uint32_t first_row,
                 std::span<float> values) const override {
    const PartShape size = shape_of(shape_, part);
    const float scale = part == Part::kEmbedding ? 1 : part == Part::kOutput ? 0.5F : 0.2F;
    for (size_t i = 0; i < values.size(); ++i) {
      const float value = number(part, layer, size_t{first_row} * size.inputs + i);
      values[i] = size.outputs == 1 ? 1 + value / 4 : value * scale;
      if (wild_ && value > 0.95F) values[i] = 0x1p29F;
    }
  }

  std::vector<float> read_bias(Part part, uint32_t layer) const override {
    std::vector<float> bias(part == Part::kKey ? shape_.kv_width() : 0);
    for (size_t i = 0; i < bias.size(); ++i) bias[i] = number(part, layer, ~i);
    return bias;
  }

 private:
  // From -1 to 1.
  float number(Part part, uint32_t layer, uint64_t index) const {
    uint64_t state = (seed_ << 48) + (uint64_t{layer} << 40) + (static_cast<uint64_t>(part) << 32);
    state = next(state) + index;
    return static_cast<float>(static_cast<int16_t>(next(state))) * 0x1p-15F;
  }

  ModelShape shape_;
  uint64_t seed_;
  bool wild_;
};

}  // namespace

ModelShape small_shape() {
  return {.layers = 3,
          .width = 64,
          .hidden = 96,
          .heads = 3,
          .kv_heads = 1,
          .head = 64,
          .vocabulary = 300,
          .epsilon = 1e-5F,
          .normalises_heads = true,
          .pairs_halves = true,
          .no_rope_interval = 2,
          .rope_base = 10000,
          .rope_scale = 0.5F,
          .rope_factors = std::vector<float>(32, 1.5F)};
}

std::unique_ptr<const ModelWeights> made_up_weights(const ModelShape& shape, uint64_t seed,
                                                    bool wild) {
  return std::make_unique<MadeUpWeights>(shape, seed, wild);
}

std::vector<Token> made_up_text(size_t count, uint64_t seed) {
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(next(seed) % small_shape().vocabulary);
  return tokens;
}

std::vector<Bytes> cache_of(PortableModel& model, std::span<const Token> tokens, ElementType type,
                            uint64_t jitter) {
  const PlaneShape shape = plane_of(type, model.shape().kv_width());
  const std::vector shapes(2 * size_t{model.shape().layers}, shape);
  ModelForecaster forecaster(model, shapes, nullptr);
  forecaster.begin_segment(tokens, {.position = 0, .rotated = true}, model.shape().layers);
  std::vector<Bytes> planes;
  for (size_t p = 0; p < shapes.size(); ++p) {
    Bytes& plane = planes.emplace_back(tokens.size() * shape.row_bytes);
    forecaster.predict(p, plane);
    // The first value's last bit, or a group's first code's.
    uint64_t state = jitter + p;
    for (size_t at = 0; at < plane.size(); at += shape.row_bytes)
      plane[at + traits(type).scale_bytes] ^= next(state) % 2;
    forecaster.accept(p, plane);
  }
  return planes;
}

}  // namespace kvtrie::test
