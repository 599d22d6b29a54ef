#pragma once

#include "codec/lossy/basis.h"
#include "codec/train/section_trainer.h"

namespace kvtrie {

// Without gradients, two things that the model's sensitivity depends on are read from the natural
// rows themselves. spec/rationale.md has the measurements behind both.
//
// A query is large in the RoPE pairs in which keys are, so a pair matters the more, the larger its
// mean square. And every query attends to the sink, so a token draws more attention the further its
// keys lie towards the sink's. That distance is its **likeness** to the sink.
class RowMoments {
 public:
  RowMoments(std::span<const BasisPlane> planes, std::span<const TrainedPlane> roles);

  // These take whole rows, in the order of the places and with no means taken away. All the
  // ordinary rows are added, and then the same ones are given to `scale_likeness`.
  void add_sink(std::span<const float> row);
  void add(std::span<const float> rows);
  void scale_likeness(std::span<const float> rows);

  // Returns the mean variance of the values at these places.
  double variance(size_t first, size_t count) const;
  // Returns how much each of a head's places matters, on any scale.
  std::vector<float> place_weights(size_t first, size_t count) const;
  // Returns each row's likeness in standard deviations, or zeros if no sink has been seen.
  std::vector<float> likeness(std::span<const float> rows) const;

 private:
  void aim_at_sink();
  double mean(size_t place) const { return sums_[place] / std::max(rows_, 1.0); }
  double mean_square(size_t place) const { return squares_[place] / std::max(rows_, 1.0); }

  std::vector<std::pair<size_t, size_t>> key_heads_;  // each is a first place and a size
  std::vector<bool> is_key_;
  std::vector<double> sums_;
  std::vector<double> squares_;
  std::vector<double> sink_sums_;
  double rows_ = 0;
  double sinks_ = 0;
  std::vector<float> direction_;
  // These are the count, the sum and the sum of squares of the rows' products with the direction.
  std::array<double, 3> scores_{};
};

}  // namespace kvtrie
