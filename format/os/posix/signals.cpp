#include "format/os/signals.h"

#include <array>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <initializer_list>

#include "format/os/internal.h"

namespace kvtrie {
namespace {

std::atomic<bool> interrupted = false;
volatile std::sig_atomic_t interrupting_signal = 0;

std::array<std::atomic<int64_t>, NSIG> first_seen_ms{};

// Unlike std::chrono, this clock may be read in a signal's handler.
int64_t now_ms() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  return int64_t{time.tv_sec} * 1000 + time.tv_nsec / 1'000'000;
}

void end_by(int signal) {
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

void on_signal(int signal) {
  std::atomic<int64_t>& seen_ms = first_seen_ms[static_cast<size_t>(signal)];
  if (int64_t first = 0; !seen_ms.compare_exchange_strong(first, now_ms())) {
    if (now_ms() - first >= kSameRequestMs) end_by(signal);
    return;
  }
  interrupting_signal = signal;
  interrupted = true;
}

}  // namespace

const std::atomic<bool>& catch_interrupts() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler == SIG_IGN) continue;
    action.sa_handler = on_signal;
    action.sa_flags = 0;
    sigaction(signal, &action, nullptr);
  }
  for (const int signal : {SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_IGN);
  return interrupted;
}

void reraise_interrupt() {
  if (interrupted) end_by(interrupting_signal);
}

}  // namespace kvtrie
