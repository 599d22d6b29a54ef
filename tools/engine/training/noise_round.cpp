#include "tools/engine/training/noise_round.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "codec/train/sign_design.h"
#include "format/records/row_io.h"
#include "tools/formats/cache_format.h"

namespace kvtrie {
namespace {

// The noise is scaled until the response has this share of the rows' variance. On SmolLM2 that is a
// KL of about 0.03: well above the floor of quantised weights, and still nearly linear.
constexpr double kAimedResponse = 0.03;
// The noise is first tried at this share of the heads' spread.
constexpr double kFirstShare = 0.25;
// A trial that falls far from the aim corrects the noise by at most this factor.
constexpr double kMostCorrection = 8;

class Responses {
 public:
  Responses(TrainedModel& model, const NoiseRound& round, std::span<const Token> continuation)
      : model_(model), continuation_(continuation) {
    std::map<size_t, uint32_t> layers;
    for (const ProbedHead& head : round.heads) layers[head.section] = head.layer + 1;
    for (const ProbedHead& head : round.heads) {
      if (head.first == 0 &&
          head.layer + observed_layers(layers[head.section]) >= layers[head.section])
        observed_.push_back(head);
    }
  }

  // Each channel is in units of its spread along the continuation, as that was in the first
  // response.
  std::vector<float> after(ByteView state) {
    model_.load(state, continuation_.size());
    model_.append(continuation_);
    const MemorySource file(model_.save());
    const CacheLayout layout = import_file(file).layout;
    std::vector<float> response;
    const bool is_first = scales_.empty();
    for (const ProbedHead& head : observed_) {
      const Section& section = layout.sections.at(head.section);
      const Plane& plane = section.planes.at(head.plane);
      const auto count =
          static_cast<uint32_t>(std::min<size_t>(continuation_.size(), section.rows));
      Bytes rows(size_t{count} * plane.shape.row_bytes);
      gather_rows(file, section, plane, section.rows - count, rows);
      const std::vector<float> values = widen(plane.shape.type, rows);
      if (is_first) add_scales(values, plane.shape.width());
      response.insert(response.end(), values.begin(), values.end());
    }
    std::ranges::transform(response, scales_, response.begin(), std::multiplies());
    return response;
  }

 private:
  void add_scales(std::span<const float> values, size_t width) {
    const auto rows = static_cast<double>(values.size()) / static_cast<double>(width);
    std::vector<double> means(width);
    std::vector<double> variances(width);
    double usual = 0;
    for (size_t i = 0; i < values.size(); ++i) means[i % width] += values[i] / rows;
    for (size_t i = 0; i < values.size(); ++i)
      variances[i % width] += std::pow(values[i] - means[i % width], 2) / rows;
    for (const double variance : variances) usual += variance / static_cast<double>(width);
    // A channel that hardly varies would magnify its rounding.
    for (size_t i = 0; i < values.size(); ++i)
      scales_.push_back(
          usual > 0 ? static_cast<float>(1 / std::sqrt(variances[i % width] + usual / 32)) : 0);
  }

  TrainedModel& model_;
  std::span<const Token> continuation_;
  std::vector<ProbedHead> observed_;  // This has the first head of each plane.
  std::vector<float> scales_;
};

// Returns the factor that gives the noise its first share of the spread.
double first_gain(const NoiseRound& round) {
  double noise = 0;
  double spread = 0;
  for (size_t h = 0; h < round.heads.size(); ++h) {
    for (uint32_t row = 0; row < round.layout.sections[round.heads[h].section].rows; ++row) {
      const double size = round.noise_of(h, row).size;
      noise += size * size;
      spread += size != 0 ? round.heads[h].variance : 0;
    }
  }
  return noise > 0 ? kFirstShare * std::sqrt(spread / noise) : 1;
}

}  // namespace

uint32_t observed_layers(uint32_t layers) { return std::clamp(layers / 8, 1U, 3U); }

RoundResult run_round(TrainedModel& model, const NoiseRound& round,
                      std::span<const Token> continuation, const LinearAlgebra& algebra) {
  const auto scaled = [&](double gain) {
    return [gain, heads = round.heads, noise_of = round.noise_of](size_t head, uint32_t row) {
      NoisyState::Noise noise = noise_of(head, row);
      noise.size = std::min(gain * noise.size, std::sqrt(heads[head].variance));
      return noise;
    };
  };
  Responses responses(model, round, continuation);
  double gain = first_gain(round);
  {
    NoisyState trial(round.state, round.layout, round.heads, scaled(gain), round.seed);
    const std::vector<float> added =
        responses.after(trial.with_signs(std::vector(round.parts, true)));
    const std::vector<float> subtracted =
        responses.after(trial.with_signs(std::vector(round.parts, false)));
    double found = 0;
    for (size_t i = 0; i < added.size(); ++i)
      found += std::pow((added[i] - subtracted[i]) / 2, 2) / static_cast<double>(added.size());
    if (!std::isfinite(found))
      fail(ErrorKind::kUnsupported, "the model's answers to the probes are not finite");
    gain *= std::clamp(std::sqrt(kAimedResponse / found), 1 / kMostCorrection, kMostCorrection);
  }
  RoundResult result{.noise_of = scaled(gain)};
  NoisyState noisy(round.state, round.layout, round.heads, result.noise_of, round.seed);
  const SignDesign design(round.parts, round.seed);
  std::vector<float> all;
  for (size_t run = 0; run < design.runs(); ++run)
    std::ranges::copy(responses.after(noisy.with_signs(design.signs(run))),
                      std::back_inserter(all));
  result.effects = design.effects(std::move(all), algebra);
  return result;
}

}  // namespace kvtrie
