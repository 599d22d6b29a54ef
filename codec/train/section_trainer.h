#pragma once

// train/ fits the parts of a profile from rows in memory, for one shape of section at a time.
// format/train feeds it. There are two trainers:
//
// SectionTrainer fits the exact codec's predictors. It finds each plane's RoPE (frame_choice.h),
// gathers the moments of the natural rows (regression.h), and solves for the weights by least
// squares (panel_fit.h). The result is a few **tiers**, which are predictors of rising cost that
// save more and more bits. The user's coding level chooses among them.
//
// BasisTrainer fits the lossy codec's bases. A **probe** is a gradient of the model's output with
// respect to the cache. Probes tell how much each direction of each head matters (sensitivity.h),
// and which rows deserve finer steps (row_levels.h). Where there are no gradients, probes add
// noise to the cache instead (sign_design.h), and the rows tell the rest (row_moments.h). A basis
// is the principal components of the rows under that weighting (components.h).
//
// Training need not give the same bits everywhere, since a decoder reads the stored result. So
// unlike the codecs it uses a BLAS and libm. The BLAS is in a module that is loaded on demand,
// behind the interfaces Regression and LinearAlgebra.

#include <functional>
#include <unordered_set>

#include "codec/predict/plane_values.h"
#include "codec/train/frame_choice.h"
#include "codec/train/regression.h"

namespace kvtrie {

// Hints are what is known of the model apart from its rows. Any of it may be missing, or wrong.
struct ModelHints {
  std::vector<RotaryEmbedding> ropes;
  uint32_t kv_heads = 0;
};

struct TrainedPlane {
  uint32_t width = 0;
  bool is_key = false;
};

// A tier is an encoded predictor, and the lowest coding level that uses it.
struct Tier {
  uint8_t level = 0;
  Bytes predictor;
  size_t weights = 0;
};

// Fits the predictors for one shape of section. Its memory does not grow with the rows, apart from
// a hash of each.
class SectionTrainer {
 public:
  // If `make` is null, it finds only the frames, and `fit` must not be called.
  SectionTrainer(std::vector<TrainedPlane> planes, ModelHints hints, MakeRegression* make,
                 size_t threads);

  static bool can_train(std::span<const PlaneShape> planes);

  // Adds a block of all the planes, which may be of any predictable types. Rows that were added
  // before are passed over, so that a shared prefix counts once.
  void add(const BlockShape& shape, ByteView content, uint32_t position, bool rotated);

  const std::vector<TrainedPlane>& planes() const { return planes_; }
  const ModelHints& hints() const { return hints_; }
  // Returns each plane's frame, or none until some rows have been added.
  const std::vector<Frame>& frames() {
    flush();
    return frames_;
  }

  size_t rows() const { return seen_.size(); }
  size_t least_rows() const;
  // Returns the number of rows beyond which more help little.
  size_t ample_rows() const;

  // Returns the tiers, cheapest first. `on_plane` is called as each plane is fitted.
  std::vector<Tier> fit(const std::function<void()>& on_plane);

 private:
  void flush();
  void choose_frames();
  PlaneSample sample(size_t plane);

  std::vector<TrainedPlane> planes_;
  ModelHints hints_;
  std::vector<size_t> starts_;  // of each plane in a row, and then the row's end
  std::vector<Panel> panels_;
  std::unique_ptr<Regression> regression_;
  std::vector<Frame> frames_;
  std::unordered_set<size_t> seen_;
  // These rows wait to be added to the regression.
  std::vector<float> waiting_;
  std::vector<uint32_t> positions_;
  std::vector<bool> transformed_;  // by plane
  PlaneValues values_;
};

}  // namespace kvtrie
