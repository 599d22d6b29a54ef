#include "tools/formats/lmcache/key_fit.h"

#include <algorithm>
#include <complex>
#include <map>
#include <numeric>

#include "codec/lossy/basis.h"
#include "codec/predict/float_rows.h"
#include "codec/profile/strip_frame.h"

namespace kvtrie {
namespace {

using Complex = std::complex<double>;

constexpr uint32_t kSampledRows = 64;
constexpr uint32_t kLastPosition = 1U << 20;
// This is the least mean cosine of the angles that the position leaves unexplained. It allows a
// fifth of a radian, which is about what an error of one token gives.
constexpr double kLeastAgreement = 0.98;
// A layer's likeness is 1 if its means are the profile's, and about 0 for other weights.
constexpr double kLeastLikeness = 0.5;

// A comparison sums, over pairs of channels, the product of the sample's mean and the profile's,
// and what that product would be if the two were equal.
struct Comparison {
  Complex product;
  double size = 0;
};
// The key is RoPE's turn for one position.
using Comparisons = std::map<uint32_t, Comparison>;

Complex turned_back(uint32_t phase) {
  const Angle angle = angle_of(phase);
  return {angle.cosine, -angle.sine};
}

// `channels` says where each of the profile's channels is in a row of `sample`.
Comparisons compare(const UsualKeys& usual, std::span<const uint32_t> channels,
                    std::span<const uint32_t> rows, std::span<const float> sample) {
  const Frame& frame = *usual.frame;
  const size_t width = channels.size();
  const auto channel_at = [&](size_t place) {
    return channels[place - place % frame.period() + frame.order[place % frame.period()]];
  };
  Comparisons result;
  for (size_t place = 0; place < width; place += 2) {
    const size_t pair = place % frame.period() / 2;
    const uint32_t turn = pair < frame.turns.size() ? frame.turns[pair] : 0;
    const size_t real = channel_at(place);
    const size_t imaginary = channel_at(place + 1);
    Complex mean;
    double power = 0;
    for (size_t r = 0; r < rows.size(); ++r) {
      const Complex value(sample[r * width + real], sample[r * width + imaginary]);
      mean += value * turned_back(rows[r] * turn);
      power += std::norm(value);
    }
    mean /= static_cast<double>(rows.size());
    const Complex expected(usual.means[place], usual.means[place + 1]);
    // A pair counts by the share of its power that is in its mean, whatever its scale.
    const double scale = power / static_cast<double>(rows.size()) + std::norm(expected);
    if (scale == 0) continue;
    result[turn].product += mean * std::conj(expected) / scale;
    result[turn].size += (std::norm(mean) + std::norm(expected)) / (2 * scale);
  }
  return result;
}

double likeness_at(const Comparisons& layer, uint32_t position) {
  double product = 0;
  double size = 0;
  for (const auto& [turn, one] : layer) {
    product += (one.product * turned_back(position * turn)).real();
    size += one.size;
  }
  return size > 0 ? product / size : 0;
}

std::optional<uint32_t> find_position(std::span<const Comparisons> layers, uint32_t step) {
  Comparisons all;
  for (const Comparisons& layer : layers) {
    for (const auto& [turn, one] : layer) {
      all[turn].product += one.product;
      all[turn].size += one.size;
    }
  }
  // The slow turns have far larger means, but only the fast ones tell near positions apart. So all
  // count alike.
  double perfect = 0;
  for (auto& [turn, one] : all) {
    if (one.size > 0) one = {.product = one.product / one.size, .size = 1};
    perfect += std::abs(one.product) / static_cast<double>(all.size());
  }
  uint32_t best = 0;
  double most = 0;
  for (uint32_t position = 0; position <= kLastPosition; position += step) {
    if (const double likeness = likeness_at(all, position); likeness > most)
      std::tie(best, most) = std::pair(position, likeness);
  }
  const auto is_alike = [&](const Comparisons& layer) {
    return likeness_at(layer, best) >= kLeastLikeness;
  };
  if (most < kLeastAgreement * perfect || !std::ranges::all_of(layers, is_alike))
    return std::nullopt;
  return best;
}

}  // namespace

std::vector<uint32_t> other_pairing(std::span<const UsualKeys> layers) {
  std::vector<uint32_t> channels(layers.front().means.size());
  std::iota(channels.begin(), channels.end(), 0);
  // A converter reorders the layers without RoPE as it does the others.
  for (const UsualKeys& layer : layers) {
    const Frame& frame = *layer.frame;
    std::vector<uint32_t> turned;
    for (size_t place = 0; place < 2 * frame.turns.size(); ++place) {
      if (frame.turns[place / 2] != 0) turned.push_back(frame.order[place]);
    }
    if (turned.empty()) continue;
    const uint32_t first = std::ranges::min(turned);
    if (std::ranges::max(turned) - first + 1 != turned.size()) break;
    const bool pairs_neighbours = turned[1] == turned[0] + 1;
    for (size_t head = 0; head < channels.size(); head += frame.period()) {
      for (size_t i = 0; i < turned.size(); ++i) {
        const size_t other = pairs_neighbours ? i / 2 + i % 2 * (turned.size() / 2) : i;
        channels[head + turned[i]] = static_cast<uint32_t>(head + first + other);
      }
    }
    break;
  }
  return channels;
}

std::optional<KeyFit> fit_keys(std::span<const UsualKeys> layers, PlaneShape shape, uint32_t rows,
                               ByteView keys) {
  // The sinks of a first chunk are unlike all other keys.
  if (rows <= kSinkRows) return std::nullopt;
  std::vector<uint32_t> sampled(std::min(kSampledRows, rows - kSinkRows));
  for (size_t i = 0; i < sampled.size(); ++i)
    sampled[i] = kSinkRows + static_cast<uint32_t>(i * (rows - kSinkRows) / sampled.size());
  const size_t width = shape.width();
  std::vector<float> sample(sampled.size() * width);
  FloatRows floats(default_kernels());
  std::vector<uint32_t> channels(width);
  std::iota(channels.begin(), channels.end(), 0);
  for (const bool is_other : {false, true}) {
    if (is_other) channels = other_pairing(layers);
    std::vector<Comparisons> comparisons;
    for (size_t layer = 0; layer < layers.size(); ++layer) {
      for (size_t i = 0; i < sampled.size(); ++i)
        floats.widen(shape, &keys[(layer * rows + sampled[i]) * shape.row_bytes],
                     &sample[i * width]);
      comparisons.push_back(compare(layers[layer], channels, sampled, sample));
    }
    if (const std::optional<uint32_t> position = find_position(comparisons, rows))
      return KeyFit{.position = *position, .has_other_pairing = is_other};
  }
  return std::nullopt;
}

}  // namespace kvtrie
