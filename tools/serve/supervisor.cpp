#include "tools/serve/supervisor.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <ranges>
#include <thread>

#include "codec/error.h"

namespace kvtrie {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration kFirstDelay = 100ms;
constexpr Clock::duration kLongestDelay = 30s;
constexpr auto kSteadyRun = 10s;
constexpr auto kPatienceAtExit = 10s;
constexpr int kNotRun = 127;

// Empty if there is none.
std::string find_program(const std::string& name) {
  if (name.find('/') != std::string::npos) return access(name.c_str(), X_OK) == 0 ? name : "";
  const char* const path = std::getenv("PATH");
  for (const auto folder : std::views::split(std::string_view(path != nullptr ? path : ""), ':')) {
    std::string file = std::string(folder.begin(), folder.end()) + "/" + name;
    if (!folder.empty() && access(file.c_str(), X_OK) == 0) return file;
  }
  return {};
}

// Between fork and exec, so it allocates nothing.
[[noreturn]] void become_server(pid_t parent, char* const* arguments) {
  setpgid(0, 0);
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) _exit(kNotRun);
  for (const int signal : {SIGPIPE, SIGXFSZ, SIGTERM}) std::signal(signal, SIG_DFL);
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  dup2(STDERR_FILENO, STDOUT_FILENO);
  execv(arguments[0], arguments);
  _exit(kNotRun);
}

}  // namespace

Supervisor::Supervisor(std::vector<std::string> command, Counters& counters)
    : command_(std::move(command)), counters_(counters) {
  const std::string program = find_program(command_.front());
  if (program.empty())
    fail(ErrorKind::kIo,
         "there is no program {}; give --server PATH, or put llama-server on the PATH",
         command_.front());
  command_.front() = program;
  // As a variable, which a build that lacks the flag ignores and the user's own flag overrides.
  setenv("LLAMA_ARG_CACHE_IDLE_SLOTS", "0", 0);
  start();
}

Supervisor::~Supervisor() {
  if (child_ == 0) return;
  kill(child_, SIGTERM);
  for (const auto deadline = Clock::now() + kPatienceAtExit; Clock::now() < deadline;) {
    if (waitpid(child_, nullptr, WNOHANG) != 0) return;
    std::this_thread::sleep_for(10ms);
  }
  kill(child_, SIGKILL);
  waitpid(child_, nullptr, 0);
}

std::string Supervisor::default_program() {
  const std::string name = "llama-server";
  return find_program(name).empty() && access(KVTRIE_LLAMA_SERVER, X_OK) == 0 ? KVTRIE_LLAMA_SERVER
                                                                              : name;
}

int Supervisor::free_port() {
  const int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof(address);
  auto* const any = reinterpret_cast<sockaddr*>(&address);
  const bool found =
      probe >= 0 && bind(probe, any, size) == 0 && getsockname(probe, any, &size) == 0;
  if (probe >= 0) close(probe);
  if (!found) fail(ErrorKind::kIo, "there is no free port for llama-server on 127.0.0.1");
  return ntohs(address.sin_port);
}

void Supervisor::start() {
  std::vector<char*> arguments(command_.size() + 1);
  std::ranges::transform(command_, arguments.begin(),
                         [](std::string& word) { return word.data(); });
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0)
    fail(ErrorKind::kIo, "cannot start {}: {}", command_.front(),
         std::generic_category().message(errno));
  if (child == 0) become_server(parent, arguments.data());
  child_ = child;
  started_ = Clock::now();
}

std::optional<std::string> Supervisor::reap() {
  int status = 0;
  if (child_ == 0 || waitpid(child_, &status, WNOHANG) != child_) return std::nullopt;
  child_ = 0;
  return WIFSIGNALED(status)
             ? fmt::format("{} was ended by signal {}", command_.front(), WTERMSIG(status))
             : fmt::format("{} ended with status {}", command_.front(), WEXITSTATUS(status));
}

void Supervisor::keep_running() {
  if (const std::optional<std::string> end = reap()) {
    delay_ = Clock::now() > started_ + kSteadyRun
                 ? kFirstDelay
                 : std::clamp(2 * delay_, kFirstDelay, kLongestDelay);
    next_start_ = Clock::now() + delay_;
    counters_.warn(*end + ", and is started again");
  }
  if (child_ != 0 || Clock::now() < next_start_) return;
  next_start_ = Clock::now() + kLongestDelay;
  counters_.attempt("llama-server was not started", [&] { start(); });
  counters_.add(Counter::kRestarts, 1);
}

}  // namespace kvtrie
