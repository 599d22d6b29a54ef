#include "tools/serve/supervisor.h"

#include <algorithm>
#include <thread>

#include "codec/error.h"
#include "format/os/socket.h"
#include "format/os/this_process.h"

namespace kvtrie {
namespace {

using namespace std::chrono_literals;

// The delay before a restart doubles from the first of these to the second, so that a server which
// crashes at once does not flood the log. A run of kSteadyRun sets it back. All three are choices.
constexpr Clock::duration kFirstDelay = 100ms;
constexpr Clock::duration kLongestDelay = 30s;
constexpr auto kSteadyRun = 10s;
// The server gets this long to end before it is killed. Its slots have been saved by then.
constexpr auto kStopTimeout = 10s;
// The server listens before it loads its model, and answers 503 meanwhile. So it is never silent
// for this long, however large the model.
constexpr auto kSilenceTimeout = 120s;
constexpr auto kReadyInterval = 50ms;

}  // namespace

Supervisor::Supervisor(std::vector<std::string> command, Counters& counters)
    : command_(std::move(command)), counters_(counters) {
  const std::string program = find_program(command_.front());
  if (program.empty())
    fail(ErrorKind::kIo,
         "there is no program {}; give --server PATH, or put llama-server on the PATH",
         command_.front());
  command_.front() = program;
  // This stands for --no-cache-idle-slots. Unlike a flag, a variable is ignored by a build that
  // lacks the option, and gives way to the user's own flag.
  set_environment_default("LLAMA_ARG_CACHE_IDLE_SLOTS", "0");
  start();
}

Supervisor::~Supervisor() {
  if (!child_) return;
  child_->request_stop();
  const auto deadline = Clock::now() + kStopTimeout;
  while (!child_->poll() && Clock::now() < deadline) std::this_thread::sleep_for(10ms);
}

std::string Supervisor::default_program() {
  const std::string name = "llama-server";
  return find_program(name).empty() && !find_program(KVTRIE_LLAMA_SERVER).empty()
             ? KVTRIE_LLAMA_SERVER
             : name;
}

int Supervisor::free_port() {
  const std::optional<int> port = free_loopback_port();
  if (!port) fail(ErrorKind::kIo, "there is no free port for llama-server on 127.0.0.1");
  return *port;
}

void Supervisor::start() {
  child_.emplace(command_);
  started_ = Clock::now();
}

std::optional<std::string> Supervisor::reap() {
  const std::optional<ProcessEnd> end = child_ ? child_->poll() : std::nullopt;
  if (!end) return std::nullopt;
  child_.reset();
  return end->by_signal ? fmt::format("{} was ended by signal {}", command_.front(), end->code)
                        : fmt::format("{} ended with status {}", command_.front(), end->code);
}

void Supervisor::wait_until_ready(const HttpAddress& address, const Abandoned& is_stopping) {
  const HttpRequest request{.method = "GET",
                            .target = address.prefix + "/health",
                            .is_abandoned = is_stopping,
                            .timeout = 5s};
  for (Clock::time_point heard = Clock::now(); !is_stopping();
       std::this_thread::sleep_for(kReadyInterval)) {
    if (const std::optional<std::string> end = reap())
      fail(ErrorKind::kIo, "{} before it was ready; its own lines above say why", *end);
    int status = 0;
    try {
      status = send_request(address, request).status;
    } catch (const Error& error) {
      if (Clock::now() < heard + kSilenceTimeout) continue;
      fail(ErrorKind::kIo, "{}; llama-server must serve plain HTTP there", error.what());
    }
    // Under a prefix even this route wants the key, which is checked only once the model is loaded.
    if (status == kHttpOk || status == kHttpUnauthorized || status == kHttpForbidden) return;
    if (status != kHttpUnavailable) {
      fail(ErrorKind::kIo, "{} answers /health with status {}; give any --api-prefix after --",
           address.url(), status);
    }
    heard = Clock::now();
  }
  fail(ErrorKind::kInterrupted, "interrupted");
}

void Supervisor::keep_running() {
  if (const std::optional<std::string> end = reap()) {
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
