#include "tools/engine/training/probe_training.h"

#include "tools/engine/training/noise_probes.h"
#include "tools/engine/training/state_probes.h"

namespace kvtrie {
namespace {

constexpr size_t kCalibrationTrials = 4;
constexpr size_t kCheckedTrials = 2;

}  // namespace

ProbeTraining::ProbeTraining(ProbedModel& model, std::span<const Passage> passages,
                             Journal& journal, const std::filesystem::path& scratch,
                             Runtime& runtime)
    : model_(model),
      passages_(passages),
      journal_(journal),
      runtime_(runtime),
      excerpts_(passages, model),
      calibrator_(model, scratch, runtime) {}

double ProbeTraining::floor() { return calibrator_.floor(excerpts_.trials(0, 1).front()); }

void ProbeTraining::fit(ProfileTrainer& frames, const LinearAlgebra& algebra,
                        ProfileFile& profile) {
  LossyTrainer trainer(frames, algebra, runtime_);
  for (const Passage& passage : passages_) {
    std::vector<bool> has_digits;
    has_digits.reserve(passage.tokens.size());
    for (const Token token : passage.tokens) has_digits.push_back(model_.has_digit(token));
    trainer.add_passage(*passage.archive, passage.session, passage.session.info.identity.rotation,
                        passage.first, passage.end, std::move(has_digits));
  }
  runtime_.progress.begin("reading the rows", 0);
  measure_sensitivity(model_, excerpts_, trainer, algebra, journal_, runtime_.progress);
  if (trainer.work() == 0) fail(ErrorKind::kUnsupported, "{}", kWhatCanBeLossy);
  runtime_.progress.begin("fitting the bases", trainer.work(), WorkUnit::kSteps);
  trainer.fit(profile, [&] { runtime_.progress.advance(1, WorkUnit::kSteps); });
}

void ProbeTraining::calibrate(ProfileFile& profile, std::optional<MatrixShape> state_shape) {
  const std::vector<Trial> trials = excerpts_.trials(0, kCalibrationTrials);
  set_state_steps(profile, std::nullopt);
  calibrator_.calibrate(profile, trials, journal_);
  if (!state_shape) return;
  set_state_steps(profile, measure_state_steps(model_, *state_shape, trials,
                                               floor_of(profile.profile().calibration), journal_,
                                               runtime_.progress));
}

SampleCheck ProbeTraining::check(const CodingOptions& options) {
  return calibrator_.check(excerpts_.trials(kCalibrationTrials, kCheckedTrials), options);
}

std::string describe(const SampleCheck& check) {
  return fmt::format(
      "a sample is {:.1f} times smaller than its slot files, at a KL of {:.2g}, of which {:.2g} is "
      "the engine's own noise",
      1 / check.size_share, check.divergence.mean_kl, check.divergence.floor_kl);
}

}  // namespace kvtrie
