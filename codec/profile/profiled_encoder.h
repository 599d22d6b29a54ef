#pragma once

#include "codec/profile/layer_history.h"
#include "codec/profile/reference_search.h"

namespace kvtrie {

// Codes the planes of profiled blocks.
class ProfiledEncoder {
 public:
  // Writes the references, and leaves a model for each plane.
  void encode(std::span<const PlaneValues> planes, LayerHistory& history, const Kernels& kernels,
              StreamWriter& streams, RangeEncoder& coder);
  const SurpriseModel& model(size_t plane) const { return work_[plane].model; }

 private:
  // The arrays are by strip, slot and place.
  struct PlaneWork {
    const PlanePredictor* predictor = nullptr;
    SurpriseModel model;
    AlignedVector<uint16_t> patterns;
    AlignedVector<float> first_predictions;
    AlignedVector<float> surprises;
  };

  void predict(const PlaneValues& plane, size_t first_place, LayerHistory& history,
               PlaneWork& work);
  void code(StripFrame& frame, const Kernels& kernels, PlaneWork& work, RangeEncoder& coder);

  std::vector<PlaneWork> work_;
  ReferenceSearch search_;
  References references_;
  std::vector<int32_t> levels_;
  Scratch<float> values_;
  Scratch<float> predictions_;
};

}  // namespace kvtrie
