#include "tools/engine/training/gradient_training.h"

#include <algorithm>

#include "tools/engine/fidelity.h"
#include "tools/engine/training/quotes.h"
#include "tools/formats/cache_format.h"

namespace kvtrie {
namespace {

constexpr size_t kMostProbes = 16;
constexpr size_t kMostTrials = 8;
// A confident copy has almost no curvature at temperature 1, and yet a coarse row can upset it.
constexpr float kQuoteTemperature = 2;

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

}  // namespace

GradientTraining::GradientTraining(TrainedModel& model, ProfileTrainer& exact,
                                   const LinearAlgebra& algebra, Passages passages,
                                   const std::filesystem::path& output, Runtime& runtime)
    : model_(model),
      passages_(passages),
      output_(output),
      runtime_(runtime),
      scratch_(ArchiveWriter::draft(output)),
      trainer_(exact, algebra, runtime),
      probed_(spread_over(passages, kLeastPassageTokens, kMostProbes)) {
  // Refinement covers most of a short session, so long ones are what is calibrated for.
  size_t least_tokens = kLeastPassageTokens;
  for (const std::vector<Token>& passage : passages)
    least_tokens = std::max(least_tokens, passage.size() / 2);
  tried_ = spread_over(passages, least_tokens, kMostTrials);
}

size_t GradientTraining::continuation_of(size_t passage) const {
  return std::min({size_t{kFidelityTokens}, passages_[passage].size() / 6, model_.batch_tokens()});
}

Session GradientTraining::keep(const Source& file) {
  return pack_scratch(*scratch_, runtime_, file, std::to_string(kept_++), model_.rotation());
}

// A passage ends with the continuation of its trial, and then that of its probe.
void GradientTraining::prefill(size_t passage) {
  const std::span<const Token> tokens = passages_[passage];
  std::span<const Token> rest = tokens;
  const size_t count = continuation_of(passage);
  if (tried_[passage]) {
    // The divergence falls along a continuation, so a short one would overstate its mean.
    const size_t tried = std::min(size_t{kFidelityTokens}, tokens.size() / 4);
    const std::span<const Token> earlier = tokens.first(tokens.size() - tried - count);
    rest = tokens.last(tried + count);
    model_.append(earlier);
    const auto state = [this, start = keep(MemorySource(model_.save()))] {
      Bytes file(start.info.source_bytes);
      MemorySink sink(file);
      SessionReader(*scratch_, runtime_).unpack(start, sink);
      return file;
    };
    trials_.push_back({.state = state, .next = rest.first(tried)});
    earlier_ = earlier;
  }
  if (!probed_[passage]) return model_.append(rest);
  model_.append(rest.first(rest.size() - count));
  gradients_ = model_.probe(rest.last(count), 1);
  runtime_.progress.advance(count, WorkUnit::kTokens);
}

void GradientTraining::probe_quotes(const Trial& trial) {
  const std::vector<Token> quotes =
      draw_quotes(model_, earlier_, std::min(trial.next.size(), model_.batch_tokens()),
                  static_cast<uint32_t>(kept_));
  model_.load(trial.state(), quotes.size());
  gradients_ = model_.probe(quotes, kQuoteTemperature);
  const MemorySource file(model_.save());
  trainer_.add_probe(file, import_file(file).layout, gradients_);
}

void GradientTraining::study(size_t passage, const Source& file) {
  Session session = keep(file);
  const CacheLayout layout = session.layout;
  trainer_.add_passage(*scratch_, std::move(session), model_.rotation());
  if (probed_[passage]) trainer_.add_probe(file, layout, gradients_);
  if (tried_[passage]) probe_quotes(trials_.back());
  gradients_.clear();
}

bool GradientTraining::finish(ProfileFile& profile) {
  if (trainer_.work() == 0) return false;
  runtime_.progress.begin("fitting the bases", trainer_.work(), WorkUnit::kSteps);
  trainer_.fit(profile, [&] { runtime_.progress.advance(1, WorkUnit::kSteps); });
  Journal journal;
  Calibrator(model_, output_, runtime_).calibrate(profile, trials_, journal);
  return true;
}

void prefill_passages(TrainedModel& model, Passages passages, ProfileTrainer& trainer,
                      GradientTraining* lossy) {
  for (size_t p = 0; p < passages.size(); ++p) {
    model.start(passages[p].size());
    lossy != nullptr ? lossy->prefill(p) : model.append(passages[p]);
    const MemorySource file(model.save());
    trainer.add(file, import_file(file).layout, model.rotation());
    if (lossy != nullptr) lossy->study(p, file);
  }
}

}  // namespace kvtrie
