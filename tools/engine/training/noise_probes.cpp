#include "tools/engine/training/noise_probes.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "codec/train/sign_design.h"
#include "tools/engine/training/noise_round.h"
#include "tools/engine/training/quotes.h"
#include "tools/formats/cache_format.h"

namespace kvtrie {
namespace {

using Numbers = Journal::Numbers;

constexpr Ages kOld{.first = BasisTrainer::kFirstOldAge, .end = UINT32_MAX};
constexpr Ages kRecent{.first = 0, .end = BasisTrainer::kFirstOldAge};

// Each round of heads has a context of this size, and its runs share this many tokens of
// continuation.
struct RoundPlan {
  const char* name;
  Ages ages;
  size_t rounds;
  uint32_t context_tokens;
  size_t run_tokens;
};
constexpr RoundPlan kOldPlan{"old", kOld, kProbedExcerpts, 1280, 3072};
// The first few tokens of a continuation take most of the harm from recent rows.
constexpr RoundPlan kRecentPlan{"recent", kRecent, 2, 320, 1024};
constexpr size_t kBandRounds = 2;
constexpr size_t kLeastContinuation = 16;
// A third of each continuation after old rows quotes its context.
constexpr size_t kQuotedPart = 3;

// A round gives all heads about the same effect, as far as earlier ones tell, so that the few
// strong heads do not drown the rest. No head is taken to be weaker than this share of the mean.
constexpr double kLeastShare = 0.15;
// Noise in K shifts attention to other real values, which harms the predictions more than noise in
// V does for the same response. Gradients on SmolLM2 gave this factor.
constexpr double kKeyFactor = 2.5;
// Nothing shows the effect of a section's last layer, so it is taken for the mean of this many
// before it.
constexpr uint32_t kLayersForLast = 4;
// The old rows together matter about as much in any context, so their energy is given for this
// many.
constexpr double kUsualOldRows = 3000;

// Old rows fall into bands at these likenesses. The bands of recent rows come after those.
constexpr std::array kLikenessEdges{-0.5F, 0.3F, 1.1F, 2.2F};
constexpr size_t kOldBands = kLikenessEdges.size() + 1;
constexpr size_t kBands = kOldBands + kRecentAges.size() - 1;
// A row's energy is expected to rise by this many octaves with its likeness. The codec does best
// with a steeper rise than is measured, by this factor and up to a bound, which is higher in a wide
// basis (spec/rationale.md).
constexpr double kExpectedOctaves = 1.1;
constexpr double kOctavesFactor = 1.4;
constexpr double kMostSquareOctaves = 1.6;
constexpr double kMostWideOctaves = 2.2;
// A band of recent rows is within this factor of what the rounds of heads have led to expect.
constexpr double kMostSurprise = 30;

// This is an excerpt's state, with the heads that the trainers know placed in its layout.
struct ProbedState {
  Bytes file;
  CacheLayout layout;
  std::vector<ProbedHead> heads;

  const Section& section_of(size_t head) const { return layout.sections[heads[head].section]; }
  // Returns the row's age, or nothing if it is a sink, which always stays exact.
  std::optional<uint32_t> age_of(size_t head, uint32_t row) const {
    const Section& section = section_of(head);
    return section.first_position + row >= kSinkRows ? std::optional(section.rows - 1 - row)
                                                     : std::nullopt;
  }
};

// Sensitivity weighs recent rows by their age in the same way.
double weight_of(uint32_t age, Ages ages) {
  if (age < ages.first || age >= ages.end) return 0;
  return ages.end == UINT32_MAX ? 1 : age_weight(age) / mean_age_weight(ages);
}

Ages recent_band(size_t band) { return {.first = kRecentAges[band], .end = kRecentAges[band + 1]}; }

// Returns the slope of the line that fits the points best, or 0 if they are too few to trust.
double slope_of(std::span<const std::pair<double, double>> points) {
  double mean = 0;
  for (const auto& [x, y] : points) mean += x / static_cast<double>(points.size());
  double products = 0;
  double squares = 0;
  for (const auto& [x, y] : points) {
    products += (x - mean) * y;
    squares += (x - mean) * (x - mean);
  }
  return points.size() > 2 && squares > 0 ? products / squares : 0;
}

class Prober {
 public:
  Prober(ProbedModel& model, const Excerpts& excerpts, LossyTrainer& trainer,
         const LinearAlgebra& algebra, Journal& journal, ProgressToken& progress)
      : model_(model),
        excerpts_(excerpts),
        trainer_(trainer),
        algebra_(algebra),
        journal_(journal),
        progress_(progress),
        bases_(trainer.study()) {
    for (size_t kind = 0; const auto& [ignored, basis] : bases_) {
      for (const HeadSlice& head : basis.heads()) heads_.push_back({head, kind});
      ++kind;
    }
  }

  void run() {
    if (heads_.empty()) return;
    progress_.begin("probing", kOldPlan.rounds + kRecentPlan.rounds + kBandRounds,
                    WorkUnit::kSteps);
    old_ = measure_heads(kOldPlan);
    recent_ = measure_heads(kRecentPlan);
    Numbers sums(4 * kBands);
    for (size_t round = 0; round < kBandRounds; ++round) {
      const Numbers numbers = step("bands", round, sums.size(), [&] { return band_round(round); });
      std::ranges::transform(sums, numbers, sums.begin(), std::plus());
    }
    conclude(sums);
  }

 private:
  Numbers step(std::string_view name, size_t round, size_t count,
               const std::function<Numbers()>& take) {
    Numbers numbers = journal_.recall(fmt::format("{} {}", name, round), count, take);
    progress_.advance(1, WorkUnit::kSteps);
    return numbers;
  }

  ProbedState state_of(const Excerpt& excerpt) const {
    ProbedState state{.file = excerpt.state(model_), .heads = heads_};
    state.layout = import_file(MemorySource(state.file)).layout;
    const std::vector<Section>& sections = state.layout.sections;
    for (ProbedHead& head : state.heads) {
      const SectionKind& kind =
          std::next(bases_.begin(), static_cast<ptrdiff_t>(head.section))->first;
      const auto found = std::ranges::find(sections, kind, SectionKind::of);
      if (found == sections.end() || !can_be_lossy(*found))
        fail(ErrorKind::kModelMismatch, "the engine's cache has no {} that could be lossy",
             kind.describe());
      head.section = static_cast<size_t>(found - sections.begin());
    }
    return state;
  }

  // Returns the heads' energies with a floor under them. With none known, K and V each count by
  // their spread.
  Numbers floored(const Numbers& energies) const {
    std::array<double, 2> sums{};
    std::array<double, 2> variances{};
    std::array<double, 2> counts{};
    for (size_t h = 0; h < heads_.size(); ++h) {
      const size_t role = heads_[h].is_key ? 1 : 0;
      sums[role] += energies[h];
      variances[role] += heads_[h].variance;
      ++counts[role];
    }
    Numbers result = energies;
    for (size_t h = 0; h < heads_.size(); ++h) {
      const size_t role = heads_[h].is_key ? 1 : 0;
      result[h] += sums[role] > 0 ? kLeastShare * sums[role] / counts[role]
                                  : counts[role] / (variances[role] + 1e-30);
    }
    return result;
  }

  Numbers head_round(const RoundPlan& plan, size_t round, const Numbers& known) {
    const Excerpt excerpt = excerpts_.cut(round, plan.context_tokens);
    const ProbedState state = state_of(excerpt);
    const auto seed = static_cast<uint32_t>(round);
    const size_t count =
        std::clamp<size_t>(plan.run_tokens / SignDesign(heads_.size(), seed).runs(),
                           kLeastContinuation, kLeastPassageTokens / 4);
    const size_t quoted = plan.ages.first != 0 ? count / kQuotedPart : 0;
    std::vector<Token> continuation =
        draw_quotes(model_, excerpt.context().first(excerpt.cut - plan.ages.first), quoted, seed);
    const std::span<const Token> following = excerpt.following(count - quoted);
    continuation.insert(continuation.begin(), following.begin(), following.end());
    const Numbers expected = floored(known);
    const auto noise_of = [&](size_t head, uint32_t row) {
      const std::optional<uint32_t> age = state.age_of(head, row);
      return NoisyState::Noise{
          .size = age ? std::sqrt(weight_of(*age, plan.ages) / expected[head]) : 0,
          .part = static_cast<uint32_t>(head)};
    };
    RoundResult result = run_round(model_,
                                   {.state = state.file,
                                    .layout = state.layout,
                                    .heads = state.heads,
                                    .parts = heads_.size(),
                                    .noise_of = noise_of,
                                    .seed = seed},
                                   continuation, algebra_);
    for (size_t h = 0; h < heads_.size(); ++h) {
      double dose = 0;
      for (uint32_t row = 0; row < state.section_of(h).rows; ++row)
        dose += std::pow(result.noise_of(h, row).size, 2);
      result.effects[h] = dose > 0 ? result.effects[h] / dose : 0;
    }
    return result.effects;
  }

  // The first round knows nothing of the heads, and counts half.
  Numbers measure_heads(const RoundPlan& plan) {
    Numbers mean(heads_.size());
    double weights = 0;
    for (size_t round = 0; round < plan.rounds; ++round) {
      const Numbers energies =
          step(plan.name, round, mean.size(), [&] { return head_round(plan, round, mean); });
      const double weight = round == 0 ? 0.5 : 1;
      weights += weight;
      for (size_t h = 0; h < mean.size(); ++h)
        mean[h] += (energies[h] - mean[h]) * weight / weights;
    }
    return mean;
  }

  // Returns each band's effect, the effect that the heads' energies give for its noise, the latter
  // weighted by its rows' likeness, and its number of rows.
  Numbers band_round(size_t round) {
    const Excerpt excerpt = excerpts_.cut(kProbedExcerpts - 1 - round, kOldPlan.context_tokens);
    const ProbedState state = state_of(excerpt);
    std::map<size_t, std::vector<float>> likenesses;
    for (const ProbedHead& head : state.heads) {
      if (!likenesses.contains(head.section))
        likenesses[head.section] = trainer_.likeness(
            MemorySource(state.file), state.layout.sections[head.section], model_.rotation());
    }
    const auto likeness_of = [&](size_t head, uint32_t row) {
      return likenesses[state.heads[head].section][row];
    };
    const auto band_of = [&](size_t head, uint32_t row) -> std::optional<uint32_t> {
      const std::optional<uint32_t> age = state.age_of(head, row);
      if (!age) return std::nullopt;
      if (*age >= kOld.first)
        return std::ranges::upper_bound(kLikenessEdges, likeness_of(head, row)) -
               kLikenessEdges.begin();
      return kOldBands +
             static_cast<size_t>(std::ranges::upper_bound(kRecentAges, *age) -
                                 kRecentAges.begin()) -
             1;
    };
    const std::array energies{floored(old_), floored(recent_)};
    const auto energy_of = [&](size_t head, uint32_t row) {
      const uint32_t age = state.age_of(head, row).value();
      return age >= kOld.first ? energies[0][head] : energies[1][head] / weight_of(age, kRecent);
    };
    const auto for_each_row = [&](const auto& visit) {
      for (size_t head = 0; head < heads_.size(); ++head) {
        for (uint32_t row = 0; row < state.section_of(head).rows; ++row) {
          if (const std::optional<uint32_t> band = band_of(head, row)) visit(head, row, *band);
        }
      }
    };
    // Each band is to have about the same effect.
    Numbers sizes(kBands);
    for_each_row([&](size_t head, uint32_t row, uint32_t band) {
      sizes[band] += band < kOldBands
                         ? std::exp2(kExpectedOctaves * std::min(likeness_of(head, row), 4.0F))
                         : 1;
    });
    const auto noise_of = [&](size_t head, uint32_t row) {
      const std::optional<uint32_t> band = band_of(head, row);
      return band ? NoisyState::Noise{.size = 1 / std::sqrt(sizes[*band] * energy_of(head, row)),
                                      .part = *band}
                  : NoisyState::Noise();
    };
    const RoundResult result = run_round(model_,
                                         {.state = state.file,
                                          .layout = state.layout,
                                          .heads = state.heads,
                                          .parts = kBands,
                                          .noise_of = noise_of,
                                          .seed = static_cast<uint32_t>(round)},
                                         excerpt.following(kLeastPassageTokens / 4), algebra_);
    Numbers numbers = result.effects;
    numbers.resize(4 * kBands);
    for_each_row([&](size_t head, uint32_t row, uint32_t band) {
      const double expected = std::pow(result.noise_of(head, row).size, 2) * energy_of(head, row);
      numbers[kBands + band] += expected;
      numbers[2 * kBands + band] += expected * likeness_of(head, row);
      numbers[3 * kBands + band] += 1.0 / static_cast<double>(heads_.size());
    });
    return numbers;
  }

  // Allows for what the response does not show.
  Numbers corrected(Numbers energies) const {
    std::map<size_t, uint32_t> layers;
    for (const ProbedHead& head : heads_) layers[head.section] = head.layer + 1;
    for (size_t h = 0; h < heads_.size(); ++h) {
      const ProbedHead& head = heads_[h];
      const uint32_t observed = observed_layers(layers[head.section]);
      const uint32_t later = layers[head.section] - 1 - head.layer;
      if (later != 0) {
        energies[h] *= (head.is_key ? kKeyFactor : 1) * observed / std::min(observed, later);
        continue;
      }
      double sum = 0;
      double count = 0;
      for (size_t before = 0; before < h; ++before) {
        const ProbedHead& other = heads_[before];
        if (other.section != head.section || other.is_key != head.is_key ||
            other.layer == head.layer || other.layer + kLayersForLast < head.layer)
          continue;
        sum += energies[before] * other.variance;
        ++count;
      }
      energies[h] =
          std::max(energies[h], count != 0 && head.variance > 0 ? sum / count / head.variance : 0);
    }
    return std::ranges::max(energies) > 0 ? energies : floored(energies);
  }

  void conclude(const Numbers& sums) {
    const auto part = [&](size_t index) { return std::span(sums).subspan(index * kBands, kBands); };
    const auto [effects, expected, likenesses, rows] =
        std::tuple(part(0), part(1), part(2), part(3));
    // The rise with the likeness is fitted by least squares, with each band as one point.
    std::vector<std::pair<double, double>> points;
    double old_total = 0;
    for (size_t band = 0; band < kOldBands; ++band) {
      if (!(effects[band] > 0 && expected[band] > 0)) continue;
      points.emplace_back(likenesses[band] / expected[band],
                          std::log2(effects[band] / expected[band]));
      old_total += effects[band] / expected[band] * rows[band] / kBandRounds;
    }
    const double octaves = std::max(kOctavesFactor * slope_of(points), 0.0);
    const double old_scale = (old_total > 0 ? old_total : kOldPlan.context_tokens) / kUsualOldRows;
    std::array<Numbers, kRecentAges.size()> energies{corrected(old_)};
    for (double& energy : energies[0]) energy *= old_scale;
    for (size_t band = 0; band + 1 < kRecentAges.size(); ++band) {
      const double found = expected[kOldBands + band] > 0
                               ? effects[kOldBands + band] / expected[kOldBands + band]
                               : 1;
      const double scale = std::clamp(found, 1 / kMostSurprise, kMostSurprise) *
                           mean_age_weight(kRecent) / mean_age_weight(recent_band(band));
      for (double& energy : energies[band + 1] = corrected(recent_)) energy *= scale;
    }
    for (size_t kind = 0; auto& [ignored, basis] : bases_) {
      const bool is_wide = basis.layout() == BasisLayout::kWide;
      MeasuredSensitivity measured{
          .likeness_octaves = std::min(octaves, is_wide ? kMostWideOctaves : kMostSquareOctaves)};
      for (size_t h = 0; h < heads_.size(); ++h) {
        for (size_t band = 0; band < energies.size() && heads_[h].section == kind; ++band)
          measured.energies[band].push_back(energies[band][h]);
      }
      basis.set_sensitivity(measured);
      ++kind;
    }
  }

  ProbedModel& model_;
  const Excerpts& excerpts_;
  LossyTrainer& trainer_;
  const LinearAlgebra& algebra_;
  Journal& journal_;
  ProgressToken& progress_;
  std::map<SectionKind, BasisTrainer>& bases_;
  std::vector<ProbedHead> heads_;  // Here a head's section is the place of its kind among those.
  Numbers old_;
  Numbers recent_;
};

}  // namespace

void measure_sensitivity(ProbedModel& model, const Excerpts& excerpts, LossyTrainer& trainer,
                         const LinearAlgebra& algebra, Journal& journal, ProgressToken& progress) {
  Prober(model, excerpts, trainer, algebra, journal, progress).run();
}

}  // namespace kvtrie
