#include "codec/profile/reference_search.h"

#include <algorithm>
#include <cmath>

#include "codec/predict/fitting.h"

namespace kvtrie {
namespace {

// With sizes up to 255, the product of two rows of the widest plane fits 32 bits.
constexpr float kStepsPerDeviation = 24;
constexpr float kLargestSteps = 255;
// Sketches propose one candidate from each of this many stretches of the earlier slots.
constexpr size_t kCandidates = 8;

}  // namespace

void ReferenceSearch::reset(size_t slots, std::span<const size_t> widths, const Kernels& kernels) {
  kernels_ = &kernels;
  slots_ = slots;
  starts_.assign(1, 0);
  for (const size_t width : widths) starts_.push_back(starts_.back() + width);
  rows_.resize(slots * starts_.back());
}

void ReferenceSearch::add_strip(size_t first_place, size_t width, const float* surprises) {
  for (size_t first = 0; first < width; first += kTile) {
    std::array<float, kTile> factors{};
    for (size_t slot = 0; slot < slots_; ++slot) {
      for (size_t i = 0; i < kTile; ++i)
        factors[i] += std::fabs(surprises[slot * width + first + i]);
    }
    for (float& factor : factors)
      factor = kStepsPerDeviation * static_cast<float>(slots_) / std::max(factor, kLeastDeviation);
    for (size_t slot = 0; slot < slots_; ++slot) {
      int16_t* const row = &rows_[slot * starts_.back() + first_place + first];
      for (size_t i = 0; i < kTile; ++i) {
        row[i] = quantise<int16_t>(surprises[slot * width + first + i] * factors[i], -kLargestSteps,
                                   kLargestSteps);
      }
    }
  }
}

float ReferenceSearch::product(size_t a, size_t b, size_t plane) const {
  const int16_t* const first = &rows_[starts_[plane]];
  return static_cast<float>(kernels_->strip.dot(
      first + a * starts_.back(), first + b * starts_.back(), starts_[plane + 1] - starts_[plane]));
}

float ReferenceSearch::product(size_t a, size_t b) const {
  float sum = 0;
  for (size_t plane = 0; plane + 1 < starts_.size(); ++plane) sum += product(a, b, plane);
  return sum;
}

std::vector<Sketch> ReferenceSearch::sketches() const {
  const size_t bits = std::min(8 * sizeof(Sketch), starts_.back());
  std::vector<size_t> places(bits);
  for (size_t bit = 0; bit < bits; ++bit) places[bit] = bit * starts_.back() / bits;
  std::vector<Sketch> result(slots_);
  for (size_t slot = 0; slot < slots_; ++slot) {
    const int16_t* const row = &rows_[slot * starts_.back()];
    for (size_t bit = 0; bit < bits; ++bit)
      result[slot][bit / 64] |= uint64_t{row[places[bit]] < 0 ? 1U : 0U} << bit % 64;
  }
  return result;
}

References ReferenceSearch::choose() const {
  References references(slots_);
  if (slots_ <= kBatchRows) return references;
  const std::vector<Sketch> signs = sketches();
  std::vector<float> energies(slots_);
  for (size_t slot = 0; slot < slots_; ++slot) energies[slot] = product(slot, slot) + 1;
  struct Candidate {
    size_t slot;
    float product;
    float energy;

    float gain() const { return product * product / energy; }
  };
  std::vector<Candidate> candidates;
  for (size_t slot = kBatchRows; slot < slots_; ++slot) {
    const auto propose = [&](size_t other) {
      candidates.push_back(
          {.slot = other, .product = product(slot, other), .energy = energies[other]});
    };
    candidates.clear();
    propose(slot - kBatchRows);  // as a rule, the row before
    const size_t earlier = slot - slot % kBatchRows;
    const size_t stretch = (earlier + kCandidates - 1) / kCandidates;
    for (size_t first = 0; first < earlier; first += stretch) {
      propose(first + kernels_->loops.nearest_sketch(
                          &signs[first], std::min(stretch, earlier - first), signs[slot]));
    }
    // The second is the best for what the first leaves.
    const Candidate best = std::ranges::max(candidates, {}, &Candidate::gain);
    for (Candidate& other : candidates) {
      const float overlap = product(best.slot, other.slot);
      other.product -= overlap * best.product / best.energy;
      other.energy = std::max(other.energy - overlap * overlap / best.energy, other.energy / 16);
    }
    references[slot] = {
        static_cast<uint16_t>(best.slot),
        static_cast<uint16_t>(std::ranges::max(candidates, {}, &Candidate::gain).slot)};
  }
  return references;
}

void ReferenceSearch::fit_weights(const References& references, size_t plane,
                                  SurpriseModel& model) const {
  for (std::vector<int8_t>& weights : model.weights) weights.assign(slots_, 0);
  std::vector<float> energies(slots_);
  for (size_t slot = 0; slot < slots_; ++slot) energies[slot] = product(slot, slot, plane) + 1;
  // A weight is known to within about 1 / sqrt(width), so finer steps would cost more than they
  // save, unless little is left of the surprise.
  const auto width = static_cast<float>(starts_[plane + 1] - starts_[plane]);
  for (size_t slot = kBatchRows; slot < slots_; ++slot) {
    const auto [a, b] = references[slot];
    const float xa = product(slot, a, plane);
    const float xb = product(slot, b, plane);
    const float ab = product(a, b, plane);
    const WeightPair best = solve_pair(energies[a], ab, energies[b], xa, xb, energies[a] / 1024, 0);
    const float left = energies[slot] - best.first * xa - best.second * xb;
    const auto rounded = [&](float weight, float energy) {
      const float step = 8 * left / width > energy / 64 ? 2 : 1;
      return quantise<int8_t>(step * quantise<int8_t>(weight * kUnitSurpriseWeight / step, -32, 32),
                              -64, 64);
    };
    const int8_t second = rounded(best.second, energies[b]);
    model.weights[1][slot] = second;
    model.weights[0][slot] = rounded(
        (xa - static_cast<float>(second) / kUnitSurpriseWeight * ab) / energies[a], energies[a]);
  }
}

}  // namespace kvtrie
