#pragma once

#include "codec/predict/plane_model.h"
#include "codec/predict/plane_values.h"

namespace kvtrie {

// This holds the scale levels of a plane's differences from its base (spec, "Near-copies").
struct NearCopyModel {
  std::vector<int8_t> levels;
  std::vector<int8_t> row_levels;  // kCopyRow for a row that equals the base's

  void write(StreamWriter& out) const;
  void read(StreamReader& in, size_t rows, size_t width);
};

// Predicts each value of a plane by the same value of its base.
class NearCopyForecaster {
 public:
  // The arguments must outlive the calls of forecast.
  void reset(const PlaneValues& plane, const PlaneValues& base, const NearCopyModel& model,
             const Kernels& kernels);
  // Returns the row's forecast, which is valid until the next call.
  RowForecast forecast(size_t row);

 private:
  const PlaneValues* plane_ = nullptr;
  const PlaneValues* base_ = nullptr;
  const NearCopyModel* model_ = nullptr;
  const Kernels* kernels_ = nullptr;
  std::vector<int32_t> channel_levels_;
  std::vector<int32_t> levels_;
  std::vector<float> predictions_;
};

// Exclusive-ors a row's leftover bytes with those of the base's row, which is its own inverse.
void flip_leftovers(ByteSpan row, const uint8_t* base_row, Spread leftover);

}  // namespace kvtrie
