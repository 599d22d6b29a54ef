#pragma once

#include "codec/aligned.h"
#include "codec/block_shape.h"
#include "codec/kernels/targets.h"
#include "codec/predict/plane_model.h"

namespace kvtrie {

bool can_be_quick(const PlaneShape& shape);

// Codes the planes of a quick block (kernels/quick.h). It keeps its working memory from one plane
// to the next.
class QuickPlane {
 public:
  // The model and the distances must last until the plane has been coded.
  void reset(PlaneShape shape, const PlaneModel& model, const Distances& distances,
             const Kernels& kernels);

  // Returns false if the values cannot be predicted. The scales of q8_0 are left to the caller.
  bool encode(const uint8_t* plane, QuickEncoder& coder);
  void decode(StreamReader& streams, QuickDecoder& coder, uint8_t* plane);

 private:
  size_t rows() const { return distances_->size(); }
  bool is_copy(size_t row) const { return model_->row_levels[row] == kCopyRow; }
  size_t groups() const { return channels_.width / kGroupValues; }
  // These two fill `scales_`, and `read_scales` also writes the scales into the plane.
  void load_scales(const uint8_t* plane);
  void read_scales(StreamReader& streams, uint8_t* plane);
  void widen_scales();
  QuickRow row_of(const uint8_t* plane, size_t row) const;

  PlaneShape shape_;
  const PlaneModel* model_ = nullptr;
  const Distances* distances_ = nullptr;
  const Kernels* kernels_ = nullptr;
  QuickRowKernels row_kernels_{};
  QuickChannels channels_{};
  AlignedVector<float> means_;
  AlignedVector<float> previous_gains_;
  AlignedVector<float> reference_gains_;
  AlignedVector<int32_t> levels_;
  Bytes zeros_;  // The first row is predicted from these, with weights of 0.
  std::vector<uint16_t> scale_patterns_;
  std::vector<float> scales_;
};

}  // namespace kvtrie
