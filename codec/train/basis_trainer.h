#pragma once

#include <functional>
#include <optional>

#include "codec/lossy/lossy_coder.h"
#include "codec/train/components.h"
#include "codec/train/section_trainer.h"
#include "codec/train/sensitivity.h"

namespace kvtrie {

// A training block is rows of a passage with all their planes. None of them is an attention sink.
struct TrainingBlock {
  BlockShape shape;
  ByteView content;
  RowOrigin origin;
  ByteView base;
  std::span<const size_t> probes;  // the numbers that add_probe gave the passage's probes
};

using BlockPass = std::function<void(const std::function<void(const TrainingBlock&)>&)>;

// Fits the lossy codec's bases for one shape of section: first the one for all rows, and then those
// that refine a session's last rows.
class BasisTrainer {
 public:
  // A probe shows nothing of old rows unless its context is longer than this.
  static constexpr uint32_t kFirstOldAge = 256;
  // `fit` calls `on_step` this many times.
  static constexpr size_t kSteps = 5;

  BasisTrainer(std::span<const TrainedPlane> planes, std::span<const Frame> frames,
               std::span<const uint32_t> heads, const LinearAlgebra& algebra);

  // Adds a probe, and returns its number. It has a gradient for each plane, which is overwritten.
  size_t add_probe(std::span<PlaneGradient* const> gradients, const std::vector<bool>& transformed);
  bool can_fit() const { return sensitivities_.front().is_measured(); }

  // Returns the encoded bases. The first fit sets `unit`, which scales all errors so that step
  // level 0 is a middling one.
  std::vector<Bytes> fit(const BlockPass& pass, std::optional<double>& unit,
                         const std::function<void()>& on_step);

 private:
  struct KeptBlock {
    std::vector<PlaneShape> planes;
    uint32_t rows = 0;
    RowOrigin origin;
    Bytes content;
    Bytes decoded;
  };

  RowPass natural_pass(const BlockPass& pass, const std::vector<BasisPlane>& planes);
  void survey(const BlockPass& pass, std::vector<BasisPlane>& planes);
  BlockPass kept_pass(bool with_bases) const;
  void fit_importance(const BlockPass& pass, LoadedBasis& basis, std::span<const double> shares);
  void fit_tables(LoadedBasis& basis, bool refines);
  Bytes fit_base(const BlockPass& pass, std::optional<double>& unit,
                 const std::function<void()>& on_step);
  Bytes fit_refinement(const Sensitivity& sensitivity, double unit);

  const LinearAlgebra& algebra_;
  std::vector<BasisPlane> planes_;  // with no means or shapes
  std::vector<uint32_t> layer_tiles_;
  std::vector<Sensitivity> sensitivities_;  // of old rows, and then of ever older recent ones
  std::vector<Probe> probes_;
  std::vector<KeptBlock> kept_;  // a sample of the rows
  NaturalRows natural_{default_kernels()};
  LossyCoder coder_;
};

}  // namespace kvtrie
