#pragma once

#include <functional>
#include <optional>

#include "codec/lossy/lossy_coder.h"
#include "codec/train/components.h"
#include "codec/train/row_moments.h"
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
  const std::vector<bool>* has_digits = nullptr;  // by position in the passage, as far as is known

  bool has_digit(size_t row) const {
    const size_t position = origin.position + row;
    return has_digits != nullptr && position < has_digits->size() && (*has_digits)[position];
  }
};

using BlockPass = std::function<void(const std::function<void(const TrainingBlock&)>&)>;

// Recent rows are read by other heads, and in other directions, than old ones. These are the ages
// at which the bands of recent rows begin, and then that of the first old row.
constexpr std::array<uint32_t, 4> kRecentAges{0, 12, 64, 256};

// This is a run of a plane's values that has one weight.
struct HeadSlice {
  uint32_t plane = 0;  // in the section
  uint32_t layer = 0;  // among those of the section
  uint32_t first = 0;
  uint32_t size = 0;
  bool is_key = false;
  double variance = 0;  // of its natural values
};

// This is what probes with noise tell in place of gradients.
struct MeasuredSensitivity {
  // These are the heads' energies in old rows, and then in each band of recent ones.
  std::array<std::vector<double>, kRecentAges.size()> energies;
  // A row's energy rises by this many octaves for each standard deviation of its likeness to the
  // sink.
  double likeness_octaves = 0;
};

// Fits the lossy codec's bases for one shape of section: first the one for all rows, and then those
// that refine a session's last rows. It is given either gradients, or a measured sensitivity.
class BasisTrainer {
 public:
  // A probe shows nothing of old rows unless its context is longer than this.
  static constexpr uint32_t kFirstOldAge = kRecentAges.back();
  // `fit` calls `on_step` this many times.
  static constexpr size_t kSteps = 5;

  BasisTrainer(std::span<const TrainedPlane> planes, std::span<const Frame> frames,
               std::span<const uint32_t> heads, const LinearAlgebra& algebra);

  // Adds a probe, and returns its number. It has a gradient for each plane, which is overwritten.
  size_t add_probe(std::span<PlaneGradient* const> gradients, const std::vector<bool>& transformed);

  // Without gradients, `study` comes first. It takes the first rows of some texts, and then the
  // others.
  void study(const BlockPass& sinks, const BlockPass& pass);
  std::vector<HeadSlice> heads() const;
  std::vector<float> likeness(const TrainingBlock& block);
  void set_sensitivity(const MeasuredSensitivity& measured);

  bool can_fit() const { return sensitivities_.front().is_measured(); }
  BasisLayout layout() const { return plan_.layout; }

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
  std::vector<TrainedPlane> roles_;
  std::vector<uint32_t> layers_;  // of each of `planes_`
  std::vector<uint32_t> layer_tiles_;
  BasisPlan plan_;
  std::optional<RowMoments> moments_;
  double likeness_octaves_ = 0;
  std::vector<Sensitivity> sensitivities_;  // of old rows, and then of ever older recent ones
  std::vector<Probe> probes_;
  std::vector<KeptBlock> kept_;  // a sample of the rows
  NaturalRows natural_{default_kernels()};
  LossyCoder coder_;
};

}  // namespace kvtrie
