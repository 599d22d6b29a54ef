#include "tools/cli/measured_commit.h"

#include "tools/cli/measuring.h"

namespace kvtrie {
namespace {

constexpr int kMostAttempts = 5;
// A quality is about its divergence, and texts differ by this much.
constexpr double kQualitySlack = 2;

struct TooCoarse : std::exception {};

struct Attempt {
  float aim = 1;
  bool settled = false;
  std::optional<double> kl;
};

// Returns false if the session needs finer steps.
bool settle(EngineRun& run, Archive& archive, const SessionInfo& info, const Source& file,
            bool is_last, Attempt& attempt, Context& context) {
  const bool has_bound = run.store_flags().coding.has_bound();
  try {
    run.load_engine(context);
    attempt.kl = measure_session(run, archive, info.name, {.original = &file}, context).mean_kl();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kIo || error.kind() == ErrorKind::kInterrupted) throw;
    context.warn(
        fmt::format("the divergence of '{}' is not measured: {}", info.name, error.what()));
    return true;
  }
  const double bound = info.max_kl * (has_bound ? 1 : kQualitySlack);
  if (*attempt.kl <= bound) return true;
  if (is_last) {
    fail(ErrorKind::kUnsupported,
         "'{}' stays at a KL of {:.2g}, above {:.2g}, so nothing was stored; allow more, or use "
         "--codec exact",
         info.name, *attempt.kl, bound);
  }
  attempt.aim *= static_cast<float>(std::max(0.75 * bound / *attempt.kl, 0.01));
  return false;
}

}  // namespace

uint64_t commit_measured(EngineRun& run, ArchiveWriter& archive, const PackJob& job,
                         std::vector<PackResult>& results, Context& context) {
  std::vector<Attempt> attempts(job.count);
  const auto change = [&](bool is_last) {
    results.clear();
    context.progress().begin("packing", job.total_bytes);
    SessionWriter writer(archive, context.runtime(), run.store_flags().coding.options());
    for (size_t i = 0; i < job.count; ++i) {
      writer.set_aim(attempts[i].aim);
      results.push_back(job.pack(i, writer));
    }
    context.progress().end();
    bool all_settled = true;
    for (size_t i = 0; i < job.count && job.open; ++i) {
      Attempt& attempt = attempts[i];
      const bool is_new = !results[i].was_present || run.store_flags().replace;
      attempt.settled =
          attempt.settled || !results[i].info.is_lossy() ||
          !is_llama_format(results[i].info.format) || !is_new ||
          settle(run, archive, results[i].info, *job.open(i), is_last, attempt, context);
      all_settled = all_settled && attempt.settled;
      results[i].measured_kl = attempt.kl;
    }
    if (!all_settled) throw TooCoarse();
  };
  for (int number = 1;; ++number) {
    try {
      return archive.transact([&] { change(number == kMostAttempts); });
    } catch (const TooCoarse&) {
      context.note("the measured divergence is above the setting, so finer steps are tried");
    }
  }
}

}  // namespace kvtrie
