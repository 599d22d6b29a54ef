#include "format/os/child_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <ranges>
#include <system_error>
#include <thread>

#include "codec/error.h"
#include "format/os/file_names.h"
#include "format/os/posix/system_calls.h"

// POSIX has this variable, but only glibc declares it.
extern "C" char** environ;  // NOLINT(readability-redundant-declaration)

namespace kvtrie {
namespace {

// A helper program has the files that it is given right after its three standard streams.
constexpr int kFirstInheritedDescriptor = 3;
#ifdef __linux__
constexpr const char* kDescriptorFolder = "/proc/self/fd/";
#else
constexpr const char* kDescriptorFolder = "/dev/fd/";
#endif

// A shell reports this status for a program that it cannot run.
constexpr int kNotRun = 127;

[[noreturn]] void fail_to_start(const std::string& program) {
  fail(ErrorKind::kIo, "cannot start {}: {}", program, std::generic_category().message(errno));
}

// Returns the list that exec takes, which points into `command` and ends with null.
std::vector<char*> arguments_of(const std::vector<std::string>& command) {
  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(),
                         [](const std::string& word) { return const_cast<char*>(word.c_str()); });
  return arguments;
}

// A helper's input and output are files in memory. Unlike pipes they never fill up, so the parent
// need only wait.
Descriptor memory_file(std::string_view text, const std::string& program) {
  Descriptor file = create_memory_descriptor();
  if (!file || pwrite(file.get(), text.data(), text.size(), 0) != std::ssize(text))
    fail_to_start(program);
  return file;
}

std::string content_of(const Descriptor& file) {
  std::string text(static_cast<size_t>(std::max<off_t>(lseek(file.get(), 0, SEEK_END), 0)), 0);
  text.resize(
      static_cast<size_t>(std::max<ssize_t>(pread(file.get(), text.data(), text.size(), 0), 0)));
  return text;
}

void wait_for(pid_t child) {
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
  }
}

// A script's or a router's own children are in its process group. One that has ended stays there
// until it is reaped, which in a container may be never, so the wait is bounded.
void end_group(pid_t leader) {
  constexpr int kMostWaits = 200;
  for (int waits = 0; waits < kMostWaits && kill(-leader, SIGKILL) == 0; ++waits)
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
}

// This runs between fork and exec, so it allocates nothing.
[[noreturn]] void exec_as_child(int64_t watch, char* const* arguments, int output) {
  setpgid(0, 0);
  if (!end_with_parent(watch)) _exit(kNotRun);
  for (const int signal : {SIGPIPE, SIGXFSZ, SIGTERM}) std::signal(signal, SIG_DFL);
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO})
    dup2(output >= 0 ? output : stream, stream);
  execv(arguments[0], arguments);
  _exit(kNotRun);
}

std::string find_program_if(const std::string& name,
                            const std::function<bool(const std::string&)>& is_wanted) {
  const auto will_do = [&](const std::string& file) {
    return access(file.c_str(), X_OK) == 0 && is_wanted(file);
  };
  if (name.find('/') != std::string::npos) return will_do(name) ? name : "";
  const char* const path = std::getenv("PATH");
  for (const auto folder : std::views::split(std::string_view(path != nullptr ? path : ""), ':')) {
    std::string file = std::string(folder.begin(), folder.end()) + "/" + name;
    if (!folder.empty() && will_do(file)) return file;
  }
  return {};
}

}  // namespace

std::string find_program(const std::string& name) {
  return find_program_if(name, [](const std::string&) { return true; });
}

std::string find_other_program(const std::string& name) {
  return find_program_if(name, [](const std::string& file) {
    std::error_code ignored;
    return !std::filesystem::equivalent(file, own_program(), ignored);
  });
}

// This may be a link to the program, and the link's own name counts.
std::string own_name(const std::string& program) { return find_program(program); }

void replace_process(const std::vector<std::string>& command) {
  const std::vector<char*> arguments = arguments_of(command);
  for (const int signal : {SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_DFL);
  execv(arguments[0], arguments.data());
  fail_to_start(command[0]);
}

std::string run_helper(std::vector<std::string> command, std::string_view input,
                       const std::vector<const Source*>& files) {
  const Descriptor in = memory_file(input, command[0]);
  const Descriptor out = memory_file({}, command[0]);
  // Each descriptor is first copied above all the numbers that the child will use, so that giving
  // one its number cannot close another.
  std::vector<std::pair<Descriptor, int>> moves;
  const auto pass = [&](int from, int to) {
    const int above = kFirstInheritedDescriptor + static_cast<int>(files.size());
    if (!moves.emplace_back(Descriptor(fcntl(from, F_DUPFD_CLOEXEC, above)), to).first)
      fail_to_start(command[0]);
  };
  pass(in.get(), STDIN_FILENO);
  pass(out.get(), STDOUT_FILENO);
  for (int next = kFirstInheritedDescriptor; const Source* const file : files) {
    command.push_back(kDescriptorFolder + std::to_string(next));
    pass(file->descriptor(), next++);
  }

  const std::vector<char*> arguments = arguments_of(command);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const auto& [from, to] : moves) posix_spawn_file_actions_adddup2(&actions, from.get(), to);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  pid_t child = 0;
  const int error = posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0)
    fail(ErrorKind::kUnsupported, "cannot run {}: {}", command[0],
         std::generic_category().message(error));
  wait_for(child);
  return content_of(out);
}

ChildProcess::ChildProcess(const std::vector<std::string>& command, const Source* log,
                           bool keeps_streams) {
  const std::vector<char*> arguments = arguments_of(command);
  const int64_t watch = parent_watch();
  const int output = keeps_streams ? -1 : log != nullptr ? log->descriptor() : STDERR_FILENO;
  id_ = fork();
  if (id_ < 0) fail_to_start(command[0]);
  if (id_ == 0) exec_as_child(watch, arguments.data(), output);
  setpgid(static_cast<pid_t>(id_), static_cast<pid_t>(id_));
}

ChildProcess::~ChildProcess() {
  if (poll()) return;
  kill(static_cast<pid_t>(id_), SIGKILL);
  wait_for(static_cast<pid_t>(id_));
  end_group(static_cast<pid_t>(id_));
}

std::optional<ProcessEnd> ChildProcess::poll() {
  // If SIGCHLD is ignored, waitpid fails once the child has ended, and its status is lost.
  if (int status = 0; !end_ && waitpid(static_cast<pid_t>(id_), &status, WNOHANG) != 0) {
    end_ = WIFSIGNALED(status) ? ProcessEnd{.by_signal = true, .code = WTERMSIG(status)}
                               : ProcessEnd{.code = WEXITSTATUS(status)};
    end_group(static_cast<pid_t>(id_));
  }
  return end_;
}

void ChildProcess::request_stop() {
  if (!poll()) kill(static_cast<pid_t>(id_), SIGTERM);
}

}  // namespace kvtrie
