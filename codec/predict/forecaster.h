#pragma once

#include <vector>

#include "codec/kernels/targets.h"
#include "codec/predict/plane_model.h"
#include "codec/predict/plane_values.h"

namespace kvtrie {

// Turns a plane's model and its earlier rows into what the range coder needs for the next row.
// The encoder and the decoder share it, which is why they agree.
class Forecaster {
 public:
  // The arguments must outlive the calls of forecast.
  void reset(const PlaneValues& plane, const PlaneModel& model, const Distances& distances,
             const Kernels& kernels);

  // Returns the row's forecast, which is valid until the next call.
  RowForecast forecast(size_t row);

 private:
  const PlaneValues* plane_ = nullptr;
  const PlaneModel* model_ = nullptr;
  const Distances* distances_ = nullptr;
  const Kernels* kernels_ = nullptr;
  std::vector<float> means_;
  std::vector<float> previous_gains_;
  std::vector<float> reference_gains_;
  std::vector<int32_t> levels_;
  std::vector<float> predictions_;
  std::vector<int32_t> code_levels_;
};

}  // namespace kvtrie
