#include "format/workers.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <system_error>
#include <thread>

namespace kvtrie {
namespace {

// More would outrun any disk, and each holds about 10 MiB.
constexpr size_t kMostDefaultThreads = 16;

size_t default_threads() {
  cpu_set_t allowed;
  const size_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                           ? static_cast<size_t>(CPU_COUNT(&allowed))
                           : std::thread::hardware_concurrency();
  return std::clamp<size_t>(cores, 1, kMostDefaultThreads);
}

}  // namespace

Workers::Workers(size_t threads, const Kernels& kernels)
    : kernels_(&kernels), spaces_(threads == 0 ? default_threads() : threads) {}

void Workers::advance(uint64_t bytes) const {
  if (observer_) observer_(bytes);
}

void Workers::set_model(ModelSource source) {
  source_ = std::move(source);
  model_.reset();
}

bool Workers::has_model(const ModelIdentity& identity) const {
  return identity.is_known() && identity.is_same_model(source_.identity);
}

void Workers::require_model(const SessionInfo& info) const {
  const ModelIdentity& given = source_.identity;
  if (info.identity.is_known() ? has_model(info.identity) : given.is_known()) return;
  fail(
      ErrorKind::kModelMismatch, "'{}' needs {}{}; give that with --model", info.name,
      info.identity.is_known() ? "the model " + info.identity.describe() : "the model that made it",
      given.is_known() ? ", not " + given.describe() : "");
}

PortableModel& Workers::model_for(const SessionInfo& info) {
  require_model(info);
  if (!model_) model_ = std::make_unique<PortableModel>(source_.open(), threads(), *kernels_);
  return *model_;
}

Workspace& Workers::space(size_t thread) {
  if (!spaces_[thread]) spaces_[thread] = std::make_unique<Workspace>(*kernels_);
  return *spaces_[thread];
}

void Workers::run(size_t count, const std::function<void(size_t, Workspace&)>& job) {
  std::atomic<size_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr error;
  const auto work = [&](size_t thread) {
    try {
      for (size_t i = next++; i < count && !failed; i = next++) job(i, space(thread));
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  };
  std::vector<std::jthread> helpers;
  for (size_t thread = 1; thread < std::min(count, threads()); ++thread) {
    try {
      helpers.emplace_back(work, thread);
    } catch (const std::system_error&) {
      break;  // the threads that did start share all the work
    }
  }
  work(0);
  helpers.clear();
  if (error) std::rethrow_exception(error);
}

}  // namespace kvtrie
