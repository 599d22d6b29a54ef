#include "codec/model/model_forecaster.h"

#include <algorithm>

#include "codec/float_environment.h"

namespace kvtrie {
namespace {

constexpr uint32_t kLeastHadamard = 64;

bool is_key(size_t plane) { return plane % 2 == 0; }

}  // namespace

bool fits_model(const ModelShape& model, std::span<const PlaneShape> planes) {
  return planes.size() == 2 * size_t{model.layers} &&
         std::ranges::all_of(planes, [&](PlaneShape plane) {
           return takes_floats(plane) && plane.width() == model.kv_width();
         });
}

ModelForecaster::ModelForecaster(PortableModel& model, std::span<const PlaneShape> planes,
                                 EarlierRows earlier)
    : pass_(model),
      planes_(planes.begin(), planes.end()),
      earlier_(std::move(earlier)),
      floats_(model.kernels()),
      known_(planes.size()) {}

void ModelForecaster::forget_from(uint32_t position) {
  for (uint32_t& rows : known_) rows = std::min(rows, position);
}

// Applies the Hadamard transform of a rotated cache, which is its own inverse. The sizes are
// llama.cpp's.
void ModelForecaster::transform(size_t plane, std::span<float> values) {
  const uint32_t head = shape().head;
  if (origin_.rotated && is_quantised(planes_[plane].type) && head % kLeastHadamard == 0)
    pass_.model().kernels().strip.hadamard(
        values.data(), values.size(),
        is_key(plane) ? 1U << std::countr_zero(head) : kLeastHadamard);
}

void ModelForecaster::put(size_t plane, uint32_t position, ByteView rows) {
  const DefaultFloatEnvironment environment;
  const PlaneShape stored = planes_[plane];
  const size_t count = rows.size() / stored.row_bytes;
  const std::span<float> values = values_.take(count * stored.width());
  for (size_t r = 0; r < count; ++r)
    floats_.widen(stored, &rows[r * stored.row_bytes], &values[r * stored.width()]);
  transform(plane, values);
  const auto layer = static_cast<uint32_t>(plane / 2);
  is_key(plane) ? pass_.attention().put_keys(layer, position, values)
                : pass_.attention().put_values(layer, position, values);
}

// A segment's own rows do not count as known afterwards, since a path may leave it early.
void ModelForecaster::begin_segment(std::span<const Token> tokens, RowOrigin origin,
                                    uint32_t layers) {
  forget_from(origin.rotated == origin_.rotated ? origin.position : 0);
  origin_ = origin;
  for (size_t plane = 0; plane < 2 * size_t{layers}; ++plane) {
    for (uint32_t& known = known_[plane]; known < origin.position;) {
      const uint32_t count = std::min(kMaxBlockRows, origin.position - known);
      const ByteSpan rows = bytes_.take(size_t{count} * planes_[plane].row_bytes);
      earlier_(plane, known, rows);
      put(plane, known, rows);
      known += count;
    }
  }
  pass_.begin(tokens, origin.position);
}

void ModelForecaster::predict(size_t plane, ByteSpan base) {
  const DefaultFloatEnvironment environment;
  if (is_key(plane)) computed_ = pass_.next_layer();
  const PlaneShape stored = planes_[plane];
  const std::span<float> values = is_key(plane) ? computed_.keys : computed_.values;
  for (float& value : values) value = tamed(value);
  transform(plane, values);
  for (size_t r = 0; r < values.size() / stored.width(); ++r)
    floats_.narrow(stored, &values[r * stored.width()], &base[r * stored.row_bytes]);
}

}  // namespace kvtrie
