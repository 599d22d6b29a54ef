#include "format/os/signals.h"

#include <csignal>
#include <initializer_list>

namespace kvtrie {
namespace {

std::atomic<bool> interrupted = false;
volatile std::sig_atomic_t interrupting_signal = 0;

void on_signal(int signal) {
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
    action.sa_flags = static_cast<int>(SA_RESETHAND);
    sigaction(signal, &action, nullptr);
  }
  for (const int signal : {SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_IGN);
  return interrupted;
}

void reraise_interrupt() {
  if (interrupted) std::raise(interrupting_signal);
}

}  // namespace kvtrie
