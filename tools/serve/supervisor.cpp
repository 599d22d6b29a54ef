#include "tools/serve/supervisor.h"

#include <algorithm>

#include "format/os/this_process.h"

namespace kvtrie {
namespace {

using namespace std::chrono_literals;

// The delay before a restart doubles from the first of these to the second, so that a server which
// crashes at once does not flood the log. A run of kSteadyRun sets it back. All three are choices.
constexpr Clock::duration kFirstDelay = 100ms;
constexpr Clock::duration kLongestDelay = 30s;
constexpr auto kSteadyRun = 10s;

}  // namespace

Supervisor::Supervisor(ServerCommand launch, Counters& counters)
    : launch_(std::move(launch)), counters_(counters) {
  // This stands for --no-cache-idle-slots. Unlike a flag, a variable is ignored by a build that
  // lacks the option, and gives way to the user's own flag.
  set_environment_default("LLAMA_ARG_CACHE_IDLE_SLOTS", "0");
  // The server's notes would drown the proxy's lines, so it logs only warnings and errors. Older
  // builds read the second name.
  for (const char* const name : {"LLAMA_ARG_LOG_VERBOSITY", "LLAMA_LOG_VERBOSITY"}) {
    if (!launch_.stands_in) set_environment_default(name, "2");
  }
  start();
}

void Supervisor::restart() {
  child_.reset();
  counters_.add(Counter::kRestarts, 1);
  start();
}

void Supervisor::start() {
  child_.emplace(launch_.command,
                 launch_.stands_in ? ServerProcess::Log::kPassedOn : ServerProcess::Log::kShown);
  started_ = Clock::now();
}

void Supervisor::keep_running() {
  if (const std::optional<std::string> end = child_ ? child_->end() : std::nullopt) {
    child_.reset();
    delay_ = Clock::now() > started_ + kSteadyRun
                 ? kFirstDelay
                 : std::clamp(2 * delay_, kFirstDelay, kLongestDelay);
    next_start_ = Clock::now() + delay_;
    counters_.warn(*end + ", and is started again");
  }
  if (child_ || Clock::now() < next_start_) return;
  next_start_ = Clock::now() + kLongestDelay;
  counters_.attempt("llama-server was not started", [&] { start(); });
  counters_.add(Counter::kRestarts, 1);
}

}  // namespace kvtrie
