#include "tools/engine/training/state_probes.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "tools/formats/cache_format.h"

namespace kvtrie {
namespace {

using Numbers = Journal::Numbers;

// Each part costs a run of predictions in each of the probed trials.
constexpr size_t kMostLayerParts = 6;
constexpr size_t kProbedTrials = 2;
// Noise is this share of the root of a matrix's mean square. That is well above the floor of
// quantised weights, and its effect still grows with its square.
constexpr double kNoise = 0.3;
// A head's memory is measured over this many tokens.
constexpr size_t kMemoryTokens = 32;
// Two trials may miss what a part does for other text, so no value is taken to matter less than
// this share of the mean.
constexpr double kLeastShare = 0.1;
constexpr double kLeastEffect = 1e-9;
// The real codec is tried where its effect should be this many noise floors, or at the finest
// quality.
constexpr double kTriedFloors = 3;
// That trial corrects the probes by a factor within these bounds.
constexpr double kLeastCorrection = 0.25;
constexpr double kMostCorrection = 64;
// The inputs of a convolution have no structure, and are cut into rows of this many.
constexpr uint32_t kPlainColumns = 128;

// A state that is soon forgotten hardly moves a mean over the whole continuation, and yet may spoil
// the start of a reply. So the mean over this first part of it counts too, with this weight.
constexpr size_t kEarlyPart = 16;
constexpr double kEarlyWeight = 0.25;

double effect_of(const Fidelity& fidelity) {
  const size_t count = std::max<size_t>(fidelity.divergences.size() / kEarlyPart, 1);
  const std::span<const double> early = std::span(fidelity.divergences).first(count);
  return std::max(
      fidelity.mean_kl(),
      kEarlyWeight * std::accumulate(early.begin(), early.end(), 0.0) / static_cast<double>(count));
}

struct Head {
  size_t array = 0;
  size_t first = 0;  // among the array's values
  size_t values = 0;
  size_t part = 0;
};

// This is a saved state, whose arrays can be changed.
class StateFile {
 public:
  explicit StateFile(Bytes file) : file_(std::move(file)) {
    const Import import = import_file(MemorySource(file_));
    // A checkpoint's arrays follow those of the state itself.
    const uint64_t end = import.llama ? import.llama->body.back().end : UINT64_MAX;
    std::ranges::copy_if(import.layout.arrays, std::back_inserter(arrays_),
                         [&](const Array& array) { return array.offset < end; });
  }

  ByteView bytes() const { return file_; }
  std::span<const Array> arrays() const { return arrays_; }
  ByteSpan bytes_of(const Head& head) {
    return ByteSpan(file_).subspan(arrays_.at(head.array).offset + sizeof(float) * head.first,
                                   sizeof(float) * head.values);
  }
  std::vector<float> values_of(const Head& head) {
    std::vector<float> values(head.values);
    std::ranges::copy(bytes_of(head), writable_bytes_of(values).begin());
    return values;
  }

  // Returns the noise that it has added, which is the same for the same seed.
  std::vector<float> add_noise(const Head& head, size_t seed) {
    std::vector<float> values = values_of(head);
    const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
    const auto size =
        static_cast<float>(kNoise * std::sqrt(squares / static_cast<double>(head.values)));
    std::mt19937_64 random(seed);
    std::vector<float> noise(head.values);
    for (uint64_t i = 0, bits = 0; i < head.values; ++i) {
      bits = i % 64 == 0 ? random() : bits >> 1;
      values[i] += noise[i] = (bits & 1) != 0 ? size : -size;
    }
    std::ranges::copy(kvtrie::bytes_of(values), bytes_of(head).begin());
    return noise;
  }

 private:
  Bytes file_;
  std::vector<Array> arrays_;
};

class StateProber {
 public:
  StateProber(TrainedModel& model, double floor_kl, Journal& journal, ProgressToken& progress)
      : model_(model), floor_kl_(floor_kl), journal_(journal), progress_(progress) {}

  // Returns whether the state has such matrices, and can be coded.
  bool find_heads(StateFile state, MatrixShape shape) {
    const std::span<const Array> arrays = state.arrays();
    const auto is_f32 = [](const Array& array) { return array.type == ElementType::kF32; };
    if (arrays.empty() || !std::ranges::all_of(arrays, is_f32)) return false;
    const uint64_t layer_bytes = std::ranges::max(arrays, {}, &Array::size_bytes).size_bytes;
    if (layer_bytes % (sizeof(float) * shape.values()) != 0) return false;
    const auto layers =
        static_cast<size_t>(std::ranges::count(arrays, layer_bytes, &Array::size_bytes));
    const size_t layer_parts = std::min(layers, kMostLayerParts);
    parts_ = layer_parts + 1;
    for (size_t a = 0, layer = 0; a < arrays.size(); ++a) {
      const bool is_layer = arrays[a].size_bytes == layer_bytes;
      const size_t part = is_layer ? layer++ * layer_parts / layers : layer_parts;
      const ArraySteps& array = steps_.arrays.emplace_back(ArraySteps{
          .values = static_cast<uint32_t>(arrays[a].size_bytes / sizeof(float)),
          .shape =
              is_layer ? shape : MatrixShape{.rows = kMaxMatrixSide, .columns = kPlainColumns}});
      for (size_t first = 0; first < array.values_in_rows(); first += array.shape.values()) {
        heads_.push_back({.array = a,
                          .first = first,
                          .values = std::min(array.shape.values(), array.values_in_rows() - first),
                          .part = part});
      }
    }
    return std::ranges::all_of(heads_,
                               [&](const Head& head) { return are_codable(state.bytes_of(head)); });
  }

  StateSteps run(std::span<const Trial> trials) {
    const std::span<const Trial> probed = trials.first(std::min(trials.size(), kProbedTrials));
    progress_.begin("probing the states", 1 + probed.size() * parts_ + trials.size(),
                    WorkUnit::kSteps);
    const Numbers memories = journal_.recall("memories of heads", heads_.size(),
                                             [&] { return measure_memories(trials.front()); });
    progress_.advance(1, WorkUnit::kSteps);
    const auto disturb = [&](StateFile& state, size_t part) {
      for (size_t h = 0; h < heads_.size(); ++h) {
        if (heads_[h].part == part) state.add_noise(heads_[h], h);
      }
    };
    const Numbers energies =
        energies_of(mean_effects("parts of states", probed, parts_, disturb), memories);
    set_levels(energies);
    const double expected = expected_effect(energies);
    const double found = mean_effects(fmt::format("lossy states at {}", expected), trials, 1,
                                      [&](StateFile& state, size_t) { round(state); })
                             .front();
    // What is lost in the floor's own noise is not counted on to be that small.
    steps_.kl *=
        static_cast<float>(kNewTextFactor * std::clamp(std::max(found, floor_kl_ / 4) / expected,
                                                       kLeastCorrection, kMostCorrection));
    return steps_;
  }

 private:
  // Returns the divergence above the floor for each of `count` ways of changing the trials' states.
  Numbers mean_effects(std::string_view name, std::span<const Trial> trials, size_t count,
                       const std::function<void(StateFile&, size_t)>& change) {
    Numbers means(count, -floor_kl_);
    for (size_t t = 0; t < trials.size(); ++t) {
      const Numbers divergences = journal_.recall(fmt::format("{} {}", name, t), count, [&] {
        const StateFile exact(trials[t].state());
        const Predictions reference = predictions_after(exact, trials[t].next);
        Numbers numbers;
        for (size_t way = 0; way < count; ++way) {
          StateFile state = exact;
          change(state, way);
          numbers.push_back(
              effect_of(compare(reference, predictions_after(state, trials[t].next))));
          if (!std::isfinite(numbers.back()))
            fail(ErrorKind::kUnsupported, "the model's answers to the probes are not finite");
          progress_.advance(1, WorkUnit::kSteps);
        }
        return numbers;
      });
      for (size_t way = 0; way < count; ++way)
        means[way] += divergences[way] / static_cast<double>(trials.size());
    }
    return means;
  }

  Predictions predictions_after(const StateFile& state, std::span<const Token> next) {
    model_.load(state.bytes(), next.size());
    return model_.predict(next);
  }

  StateFile state_after(const StateFile& state, std::span<const Token> next) {
    model_.load(state.bytes(), next.size());
    model_.append(next);
    const ByteView file = model_.save();
    return StateFile({file.begin(), file.end()});
  }

  // Returns the share of an error's square that each head has kept, on average over a continuation.
  Numbers measure_memories(const Trial& trial) {
    const std::span<const Token> next =
        trial.next.first(std::min(kMemoryTokens, trial.next.size()));
    StateFile exact(trial.state());
    StateFile noisy = exact;
    for (size_t h = 0; h < heads_.size(); ++h) noisy.add_noise(heads_[h], h);
    noisy = state_after(noisy, next);
    StateFile clean = state_after(exact, next);
    Numbers memories;
    for (size_t h = 0; h < heads_.size(); ++h) {
      const std::vector<float> noise = exact.add_noise(heads_[h], h);
      const auto along_noise = [&](const std::vector<float>& values) {
        return std::inner_product(noise.begin(), noise.end(), values.begin(), 0.0);
      };
      const double kept =
          (along_noise(noisy.values_of(heads_[h])) - along_noise(clean.values_of(heads_[h]))) /
          along_noise(noise);
      // The square of the error decays by this many nats over the whole continuation.
      const double decay = -2 * std::log(kept > 1e-3 ? std::min(kept, 0.999) : 1e-3) *
                           kFidelityTokens / static_cast<double>(next.size());
      const auto mean_over = [](double nats) { return -std::expm1(-nats) / nats; };
      memories.push_back(std::max(mean_over(decay), kEarlyWeight * mean_over(decay / kEarlyPart)));
    }
    return memories;
  }

  // Returns each head's divergence for noise that is as large as its values.
  Numbers energies_of(const Numbers& effects, const Numbers& memories) const {
    Numbers weights(parts_);
    for (size_t h = 0; h < heads_.size(); ++h)
      weights[heads_[h].part] += memories[h] * static_cast<double>(heads_[h].values);
    Numbers energies;
    for (size_t h = 0; h < heads_.size(); ++h) {
      const size_t part = heads_[h].part;
      energies.push_back(std::max({effects[part], floor_kl_ / 8, kLeastEffect}) /
                         (kNoise * kNoise) * memories[h] * static_cast<double>(heads_[h].values) /
                         weights[part]);
    }
    const double total = std::accumulate(energies.begin(), energies.end(), 0.0);
    for (size_t h = 0; h < heads_.size(); ++h)
      energies[h] = std::max(energies[h], kLeastShare * total * share_of(heads_[h]));
    return energies;
  }

  double share_of(const Head& head) const {
    double values = 0;
    for (const ArraySteps& array : steps_.arrays) values += array.values;
    return static_cast<double>(head.values) / values;
  }

  // A step leaves noise whose variance is a twelfth of its square.
  void set_levels(const Numbers& energies) {
    steps_.kl = static_cast<float>(
        std::max<double>(kStateShare * kQualities.front().kl, kTriedFloors * floor_kl_));
    for (size_t h = 0; h < heads_.size(); ++h) {
      const double square = 12 * steps_.kl * share_of(heads_[h]) / energies[h];
      steps_.arrays[heads_[h].array].levels.push_back(static_cast<int8_t>(
          std::clamp<long>(std::lround(2 * std::log2(square)), INT8_MIN, INT8_MAX)));
    }
  }

  // Returns each head's step for the divergence that the levels are meant for.
  std::vector<float> all_steps() const {
    std::vector<float> steps;
    for (const ArraySteps& array : steps_.arrays)
      std::ranges::copy(steps_.steps_for(array, steps_.kl), std::back_inserter(steps));
    return steps;
  }

  // This is less than that divergence, as far as steps are held to their largest size.
  double expected_effect(const Numbers& energies) const {
    const std::vector<float> steps = all_steps();
    double effect = 0;
    for (size_t h = 0; h < heads_.size(); ++h) effect += energies[h] * steps[h] * steps[h] / 12;
    return effect;
  }

  void round(StateFile& state) const {
    const std::vector<float> steps = all_steps();
    StateEncoder encoder;
    StateDecoder decoder;
    for (size_t h = 0; h < heads_.size(); ++h) {
      const MatrixShape shape = steps_.arrays[heads_[h].array].shape;
      const ByteSpan bytes = state.bytes_of(heads_[h]);
      if (!are_codable(bytes)) continue;
      const StateEncoder::Coded coded = encoder.encode_lossy(shape, bytes, {&steps[h], 1});
      decoder.decode(shape, coded.method, coded.bytes, {}, bytes);
    }
  }

  TrainedModel& model_;
  double floor_kl_;
  Journal& journal_;
  ProgressToken& progress_;
  StateSteps steps_;
  std::vector<Head> heads_;
  size_t parts_ = 0;
};

}  // namespace

std::optional<StateSteps> measure_state_steps(TrainedModel& model, MatrixShape shape,
                                              std::span<const Trial> trials, double floor_kl,
                                              Journal& journal, ProgressToken& progress) {
  StateProber prober(model, floor_kl, journal, progress);
  if (!prober.find_heads(StateFile(trials.front().state()), shape)) return std::nullopt;
  return prober.run(trials);
}

}  // namespace kvtrie
