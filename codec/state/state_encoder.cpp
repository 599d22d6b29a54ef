#include "codec/state/state_encoder.h"

#include <algorithm>
#include <numeric>

#include "codec/float_environment.h"

namespace kvtrie {
namespace {

// Real states stay far below this, and with it no sum of squares overflows.
constexpr uint32_t kLargestValueBits = (127U + 20) << 23;
// A block that has a base takes twice as long to decode, so that must save this many bits a value.
constexpr double kLeastBaseSaving = 1.5;
// A low byte is range-coded if the residual's level is below this in that byte's units, on average.
constexpr int kWidestCodedByte = 20;
// A residual is rounded up from this fraction of a step. Above a half, it saves more than it harms.
constexpr float kDeadZone = 0.6F;
constexpr float kLeastStep = 0x1p-100F;
// All levels from here down give a lossy row the narrowest table, so they need not be told apart.
constexpr int kLowestLossyLevel = -20;

double mean_of(std::span<const int8_t> levels) {
  return std::accumulate(levels.begin(), levels.end(), 0.0) / static_cast<double>(levels.size());
}

uint8_t choose_coded_bytes(std::span<const float> values, const MatrixModel& model) {
  uint32_t exponents = 0;
  for (const float value : values) exponents += std::bit_cast<uint32_t>(value) >> 23 & 255;
  const double last_bit = 4 * (exponents / static_cast<double>(values.size()) - 150);
  const double level = mean_of(model.row_levels) + mean_of(model.column_levels) - last_bit;
  return level < kWidestCodedByte ? 2 : level < kWidestCodedByte + 32 ? 1 : 0;
}

float largest_size(std::span<const float> values) {
  uint32_t largest = 0;
  for (const float value : values)
    largest = std::max(largest, std::bit_cast<uint32_t>(value) & 0x7fffffff);
  return std::bit_cast<float>(largest);
}

void load_values(ByteView bytes, AlignedVector<float>& values) {
  values.resize(bytes.size() / sizeof(float));
  std::ranges::copy(bytes, writable_bytes_of(values).begin());
}

}  // namespace

bool are_codable(ByteView content) {
  uint32_t excess = 0;
  for (size_t i = 0; i < content.size() / sizeof(float); ++i) {
    excess |= (load<uint32_t>(content.data() + sizeof(float) * i) & 0x7fffffff) +
              (0x80000000 - kLargestValueBits);
  }
  return excess < 0x80000000;
}

void StateEncoder::begin(MatrixShape shape, ByteView content) {
  load_values(content, values_);
  models_.resize(shape.matrices_in(values_.size()));
  size_t rows_left = values_.size() / shape.columns;
  for (MatrixModel& model : models_) {
    model.shape = {.rows = static_cast<uint32_t>(std::min<size_t>(shape.rows, rows_left)),
                   .columns = shape.columns};
    model.step = 0;
    rows_left -= model.shape.rows;
  }
}

std::span<const float> StateEncoder::matrix_of(const AlignedVector<float>& all,
                                               size_t index) const {
  return std::span(all).subspan(index * models_.front().shape.values(),
                                models_[index].shape.values());
}

StateEncoder::Coded StateEncoder::encode_exact(MatrixShape shape, ByteView content, ByteView base) {
  const DefaultFloatEnvironment environment;
  begin(shape, content);
  load_values(base, base_values_);
  base_models_.resize(models_.size());
  std::vector<size_t> improved;
  double saved_bits = 0;
  for (size_t m = 0; m < models_.size(); ++m) {
    const double bits = fitter_.fit(matrix_of(values_, m), models_[m]);
    if (base.empty()) continue;
    base_models_[m].shape = models_[m].shape;
    base_models_[m].step = 0;
    const double saving =
        bits - fitter_.fit(matrix_of(values_, m), matrix_of(base_values_, m), base_models_[m]);
    if (saving <= 0) continue;
    saved_bits += saving;
    improved.push_back(m);
  }
  if (saved_bits < kLeastBaseSaving * static_cast<double>(values_.size()))
    return finish(StateMethod::kExact, {});
  for (const size_t m : improved) std::swap(models_[m], base_models_[m]);
  return finish(StateMethod::kFromBase, base);
}

StateEncoder::Coded StateEncoder::encode_lossy(MatrixShape shape, ByteView content,
                                               std::span<const float> steps) {
  const DefaultFloatEnvironment environment;
  begin(shape, content);
  for (size_t m = 0; m < models_.size(); ++m) {
    const std::span<const float> values = matrix_of(values_, m);
    // The step is raised where the largest code would not fit 16 bits.
    models_[m].step = std::max({steps[m] * std::sqrt(fitter_.mean_square(values)),
                                largest_size(values) * 0x1p-14F, kLeastStep});
    fitter_.fit(values, models_[m]);
  }
  return finish(StateMethod::kLossy, {});
}

void StateEncoder::fit_levels(std::span<const float> values, const uint8_t* base,
                              MatrixModel& model) {
  const auto [rows, columns] = model.shape;
  const bool is_lossy = model.step != 0;
  const int lowest = is_lossy ? kLowestLossyLevel : INT8_MIN;
  predictions_.resize(values.size());
  model.row_levels.resize(rows);
  model.column_levels.resize(columns);
  AlignedVector<float> residual(columns);
  AlignedVector<float> sums(columns);
  for (size_t row = 0; row < rows; ++row) {
    float* const prediction = &predictions_[row * columns];
    model.predict(row, base, *kernels_, prediction);
    std::transform(&values[row * columns], &values[row * columns] + columns, prediction,
                   residual.begin(), std::minus());
    const float mean = kernels_->state.add_sizes(residual.data(), columns, sums.data());
    model.row_levels[row] = scale_level_of(mean / (is_lossy ? model.step : 1), lowest);
  }
  for (size_t c = 0; c < columns; ++c)
    model.column_levels[c] =
        static_cast<int8_t>(std::max(level_of(sums[c] / static_cast<float>(rows)), lowest));
  model.coded_bytes = is_lossy ? 0 : choose_coded_bytes(values, model);
}

size_t StateEncoder::add_row(Precision precision, size_t width) {
  const size_t first = pending_.empty() ? 0 : pending_.back().first + pending_.back().width;
  pending_.push_back({.precision = precision, .first = first, .width = width});
  return first;
}

void StateEncoder::add_vector(int level, std::span<const float> vector) {
  const size_t at = add_row(Precision::kF16, vector.size());
  const int raw_bytes = raw_bytes_at(level);
  vector_levels(level, row_levels_.subspan(at, vector.size()));
  for (size_t i = 0; i < vector.size(); ++i)
    row_patterns_[at + i] = pattern_of(static_cast<int32_t>(vector[i]) >> 8 * raw_bytes);
  for (int byte = raw_bytes; byte-- > 0;) {
    const ByteSpan bytes = streams_.extend(kVectorBytes, vector.size());
    for (size_t i = 0; i < vector.size(); ++i)
      bytes[i] = static_cast<uint8_t>(static_cast<int32_t>(vector[i]) >> 8 * byte);
  }
}

void StateEncoder::add_exact_row(const MatrixModel& model, size_t row, const float* values) {
  const size_t width = model.shape.columns;
  const float* const prediction = &predictions_[row * width];
  const size_t first = add_row(Precision::kBf16, width);
  uint16_t* const highs = &row_patterns_[first];
  std::copy_n(prediction, width, &row_predictions_[first]);
  model.high_levels(row, prediction, *kernels_, &row_levels_[first]);
  const auto bits_of = [](float value) { return std::bit_cast<uint32_t>(value); };
  for (size_t c = 0; c < width; ++c) highs[c] = static_cast<uint16_t>(bits_of(values[c]) >> 16);
  for (int byte = 1; byte >= 0; --byte) {
    const int shift = 8 * byte;
    if (byte + model.coded_bytes < 2) {
      uint8_t* __restrict const raw = streams_.extend(static_cast<Stream>(byte), width).data();
      for (size_t c = 0; c < width; ++c) raw[c] = static_cast<uint8_t>(bits_of(values[c]) >> shift);
      continue;
    }
    const size_t at = add_row(Precision::kF16, width);
    model.byte_levels(row, highs, shift, *kernels_, &row_levels_[at]);
    uint16_t* const patterns = &row_patterns_[at];
    for (size_t c = 0; c < width; ++c) {
      patterns[c] = pattern_of(
          static_cast<int8_t>((bits_of(values[c]) >> shift) - (bits_of(prediction[c]) >> shift)));
    }
  }
}

void StateEncoder::add_lossy_row(const MatrixModel& model, size_t row, const float* values) {
  const size_t width = model.shape.columns;
  const float* const prediction = &predictions_[row * width];
  const size_t at = add_row(Precision::kF16, width);
  model.code_levels(row, *kernels_, &row_levels_[at]);
  uint16_t* const patterns = &row_patterns_[at];
  const float unit = 1 / model.step;
  for (size_t c = 0; c < width; ++c) {
    const float steps = (values[c] - prediction[c]) * unit;
    const float size = std::min(std::fabs(steps) + (1 - kDeadZone), float{INT16_MAX});
    patterns[c] = pattern_of(static_cast<int32_t>(std::copysign(size, steps)));
  }
}

StateEncoder::Coded StateEncoder::finish(StateMethod method, ByteView base) {
  // A value takes up to three rows' patterns, and the vectors at most one more.
  const size_t most_patterns = 4 * values_.size();
  row_predictions_ = row_prediction_store_.take(most_patterns);
  row_levels_ = row_level_store_.take(most_patterns);
  row_patterns_ = row_pattern_store_.take(most_patterns);
  pending_.clear();
  streams_.clear();
  for (size_t m = 0, at = 0; m < models_.size(); at += models_[m++].shape.values()) {
    MatrixModel& model = models_[m];
    fit_levels(matrix_of(values_, m), base.empty() ? nullptr : &base[sizeof(float) * at], model);
    model.write(method, streams_);
    for (size_t k = 0; k < model.components.size(); ++k) {
      add_vector(model.components[k].left_level, model.left_of(k));
      add_vector(model.components[k].right_level, model.right_of(k));
    }
    for (size_t row = 0; row < model.shape.rows; ++row) {
      const float* const values = &values_[at + row * model.shape.columns];
      method == StateMethod::kLossy ? add_lossy_row(model, row, values)
                                    : add_exact_row(model, row, values);
    }
  }
  uint16_t* const words = words_.take(2 * most_patterns + kLanes).data();
  RangeEncoder coder{.states = {}, .next_word = words};
  coder.states.fill(kLowestState);
  for (auto row = pending_.rbegin(); row != pending_.rend(); ++row) {
    RowForecast forecast = code_forecast(row_levels_.subspan(row->first, row->width));
    forecast.precision = row->precision;
    if (row->precision == Precision::kBf16) forecast.predictions = &row_predictions_[row->first];
    kernels_->range.encode_row(forecast, bytes_of(row_patterns_.subspan(row->first)).data(), coder);
  }
  coded_.clear();
  ByteWriter out(coded_);
  streams_.write(out, Packing::kCountsOrRaw);
  out.bytes(bytes_of(std::span<const uint16_t>(words, coder.next_word)));
  out.bytes(bytes_of(coder.states));
  return {.method = method, .bytes = coded_};
}

}  // namespace kvtrie
