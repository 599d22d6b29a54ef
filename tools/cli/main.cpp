#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <system_error>

#include "codec/error.h"
#include "tools/cli/cli.h"

namespace {

std::atomic<bool> interrupted = false;
volatile std::sig_atomic_t interrupting_signal = 0;

void on_signal(int signal) {
  interrupting_signal = signal;
  interrupted = true;
}

// The first signal lets the command undo its work. A second ends the process at once, which is
// safe too.
void handle_signals() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler == SIG_IGN) continue;  // as under nohup
    action.sa_handler = on_signal;
    action.sa_flags = static_cast<int>(SA_RESETHAND);
    sigaction(signal, &action, nullptr);
  }
  // These become errors of the write that caused them.
  for (const int signal : {SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_IGN);
}

// Returns 0 or an error number.
int write_all(int descriptor, std::string_view text) {
  while (!text.empty()) {
    const ssize_t done = write(descriptor, text.data(), text.size());
    if (done >= 0) {
      text.remove_prefix(static_cast<size_t>(done));
    } else if (errno == EAGAIN) {
      pollfd ready{.fd = descriptor, .events = POLLOUT, .revents = 0};
      poll(&ready, 1, -1);
    } else {
      return errno;
    }
  }
  return 0;
}

void write_output(std::string_view text) {
  const int error = write_all(STDOUT_FILENO, text);
  if (error == EINTR) kvtrie::fail(kvtrie::ErrorKind::kInterrupted, "interrupted");
  if (error != 0) {
    kvtrie::fail(kvtrie::ErrorKind::kIo, "cannot write to standard output: {}",
                 std::generic_category().message(error));
  }
}

// Otherwise the archive would be opened as a closed standard stream, and messages written into it.
void reserve_standard_streams() {
  for (int descriptor = 0; descriptor <= STDERR_FILENO; ++descriptor) {
    if (fcntl(descriptor, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

}  // namespace

int main(int argc, char** argv) {
  reserve_standard_streams();
  handle_signals();
  const int status =
      kvtrie::run_cli({argv + 1, argv + argc},
                      {.files = kvtrie::local_file_system(),
                       .out = write_output,
                       .err = [](std::string_view text) { write_all(STDERR_FILENO, text); },
                       .out_is_terminal = isatty(STDOUT_FILENO) != 0,
                       .err_is_terminal = isatty(STDERR_FILENO) != 0,
                       .interrupted = &interrupted});
  if (status != 0 && interrupted)
    std::raise(interrupting_signal);  // so that a calling script stops too
  return status;
}
