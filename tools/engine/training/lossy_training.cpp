#include "tools/engine/training/lossy_training.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "tools/engine/fidelity.h"
#include "tools/formats/cache_format.h"

namespace kvtrie {
namespace {

constexpr size_t kMostProbes = 16;
constexpr size_t kMostTrials = 8;
constexpr size_t kQuoteTokens = 12;
constexpr size_t kQuoteCandidates = 8;
// A quote is recognised by this many tokens.
constexpr size_t kCueTokens = 3;
// A confident copy has almost no curvature at temperature 1, and yet a coarse row can upset it.
constexpr float kQuoteTemperature = 2;
// New text diverges by about this factor more than the text that the bases were fitted on.
constexpr double kNewTextFactor = 1.2;

// Chooses at most `most` of the passages that have at least `least_tokens`, evenly spread.
std::vector<bool> spread_over(std::span<const std::vector<Token>> passages, size_t least_tokens,
                              size_t most) {
  std::vector<size_t> long_enough;
  for (size_t p = 0; p < passages.size(); ++p) {
    if (passages[p].size() >= least_tokens) long_enough.push_back(p);
  }
  std::vector<bool> chosen(passages.size());
  const size_t count = std::min(most, long_enough.size());
  for (size_t i = 0; i < count; ++i) chosen[long_enough[i * long_enough.size() / count]] = true;
  return chosen;
}

// Draws a few quotes, and returns the one with the most numbers, which no model could guess.
std::span<const Token> draw_quote(const TrainedModel& model, std::span<const Token> text,
                                  std::mt19937& random) {
  std::array<std::span<const Token>, kQuoteCandidates> quotes;
  for (std::span<const Token>& quote : quotes)
    quote = text.subspan(random() % (text.size() - kQuoteTokens), kQuoteTokens);
  return std::ranges::max(quotes, {}, [&](std::span<const Token> quote) {
    return std::ranges::count_if(quote.subspan(kCueTokens),
                                 [&](Token token) { return model.has_digit(token); });
  });
}

// Under this calibration, a divergence of 2^(level / 8) asks for that step level.
float stand_in_kl(int level) { return std::exp2(static_cast<float>(level) / 8); }

}  // namespace

LossyTraining::LossyTraining(TrainedModel& model, ProfileTrainer& exact,
                             const LinearAlgebra& algebra, Passages passages,
                             const std::filesystem::path& output, Runtime& runtime)
    : model_(model),
      passages_(passages),
      output_(output),
      runtime_(runtime),

      scratch_(ArchiveWriter::draft(output)),
      trainer_(exact, algebra, *scratch_, runtime),
      probed_(spread_over(passages, kLeastPassageTokens, kMostProbes)) {
  // Refinement covers most of a short session, so long ones are what is calibrated for.
  size_t least_tokens = kLeastPassageTokens;
  for (const std::vector<Token>& passage : passages)
    least_tokens = std::max(least_tokens, passage.size() / 2);
  tried_ = spread_over(passages, least_tokens, kMostTrials);
}

size_t LossyTraining::continuation_of(size_t passage) const {
  return std::min({size_t{kFidelityTokens}, passages_[passage].size() / 6, model_.batch_tokens()});
}

Session LossyTraining::keep(const Source& file) {
  return pack_scratch(*scratch_, runtime_, file, std::to_string(kept_++), model_.rotation());
}

// A passage ends with the continuation of its trial, and then that of its probe.
void LossyTraining::prefill(size_t passage) {
  const std::span<const Token> tokens = passages_[passage];
  std::span<const Token> rest = tokens;
  const size_t count = continuation_of(passage);
  if (tried_[passage]) {
    // The divergence falls along a continuation, so a short one would overstate its mean.
    const size_t tried = std::min(size_t{kFidelityTokens}, tokens.size() / 4);
    const std::span<const Token> earlier = tokens.first(tokens.size() - tried - count);
    rest = tokens.last(tried + count);
    model_.append(earlier);
    trials_.push_back({.start = keep(MemorySource(model_.save())),
                       .earlier = earlier,
                       .next = rest.first(tried)});
  }
  if (!probed_[passage]) return model_.append(rest);
  model_.append(rest.first(rest.size() - count));
  gradients_ = model_.probe(rest.last(count), 1);
  runtime_.progress.advance(count, WorkUnit::kTokens);
}

// Text seldom looks far back word for word, and the heads that do so would seem not to matter.
void LossyTraining::probe_quotes(const Trial& trial) {
  std::mt19937 random(static_cast<uint32_t>(kept_));
  std::vector<Token> quotes;
  while (quotes.size() < trial.next.size()) {
    const std::span<const Token> quote = draw_quote(model_, trial.earlier, random);
    quotes.insert(quotes.end(), quote.begin(), quote.end());
  }
  quotes.resize(std::min(trial.next.size(), model_.batch_tokens()));
  model_.restore(*scratch_, runtime_, trial.start, quotes.size());
  gradients_ = model_.probe(quotes, kQuoteTemperature);
  const MemorySource file(model_.save());
  trainer_.add_probe(file, import_file(file).layout, gradients_);
}

void LossyTraining::study(size_t passage, const Source& file) {
  Session session = keep(file);
  const CacheLayout layout = session.layout;
  trainer_.add_passage(std::move(session), model_.rotation());
  if (probed_[passage]) trainer_.add_probe(file, layout, gradients_);
  if (tried_[passage]) probe_quotes(trials_.back());
  gradients_.clear();
}

// The step levels fall, so that no session finds finer rows of its own to share.
std::vector<Calibration> LossyTraining::measure(const ProfileFile& profile,
                                                std::span<const int> levels, size_t trials) {
  const std::unique_ptr<ArchiveWriter> lossy = ArchiveWriter::draft(output_);
  std::vector<double> sums(levels.size());
  for (const Trial& trial : std::span(trials_).first(trials)) {
    const auto predictions_after = [&](Archive& archive, const Session& session) {
      model_.restore(archive, runtime_, session, trial.next.size());
      return Predictions(model_.predict(trial.next), trial.next);
    };
    const Predictions reference = predictions_after(*scratch_, trial.start);
    Bytes file(trial.start.info.source_bytes);
    MemorySink sink(file);
    SessionReader(*scratch_, runtime_).unpack(trial.start, sink);
    for (size_t i = 0; i < levels.size(); ++i) {
      const Session stored = pack_scratch(
          *lossy, runtime_, MemorySource(file), "trial", model_.rotation(),
          {.codec = Codec::kLossy, .profile = &profile, .max_kl = stand_in_kl(levels[i])});
      sums[i] += compare(reference, predictions_after(*lossy, stored)).mean_kl();
      runtime_.progress.advance(1, WorkUnit::kSteps);
    }
  }
  std::vector<Calibration> points;
  for (size_t i = levels.size(); i-- > 0;) {
    const float least = points.empty() ? 1e-9F : 1.01F * points.back().kl;
    if (!points.empty() && points.back().step_level == levels[i]) continue;
    points.push_back(
        {.step_level = static_cast<int8_t>(levels[i]),
         .kl = std::max(static_cast<float>(kNewTextFactor * sums[i] / static_cast<double>(trials)),
                        least)});
  }
  return points;
}

// A first trial finds about where the qualities lie, and then all are measured there.
void LossyTraining::calibrate(ProfileFile& profile) {
  constexpr std::array kFirstLevels{10, -10};
  runtime_.progress.begin("calibrating", kFirstLevels.size() + kQualities.size() * trials_.size(),
                          WorkUnit::kSteps);
  profile.set_calibration({{.step_level = -kMostStepLevel, .kl = stand_in_kl(-kMostStepLevel)},
                           {.step_level = kMostStepLevel, .kl = stand_in_kl(kMostStepLevel)}});
  const std::vector<Calibration> rough = measure(profile, kFirstLevels, 1);
  std::vector<int> levels;
  levels.reserve(kQualities.size());
  for (const Quality& quality : kQualities) levels.push_back(step_level_for(rough, quality.kl));
  std::ranges::reverse(levels);
  profile.set_calibration(measure(profile, levels, trials_.size()));
}

bool LossyTraining::finish(ProfileFile& profile) {
  if (trainer_.work() == 0) return false;
  runtime_.progress.begin("fitting the bases", trainer_.work(), WorkUnit::kSteps);
  trainer_.fit(profile, [&] { runtime_.progress.advance(1, WorkUnit::kSteps); });
  calibrate(profile);
  return true;
}

void add_passages(TrainedModel& model, Passages passages, ProfileTrainer& trainer,
                  LossyTraining* lossy) {
  for (size_t p = 0; p < passages.size(); ++p) {
    model.start(passages[p].size());
    lossy != nullptr ? lossy->prefill(p) : model.append(passages[p]);
    const MemorySource file(model.save());
    trainer.add(file, import_file(file).layout, model.rotation());
    if (lossy != nullptr) lossy->study(p, file);
  }
}

}  // namespace kvtrie
