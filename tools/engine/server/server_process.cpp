#include "tools/engine/server/server_process.h"

#include <ranges>
#include <thread>

#include "codec/error.h"
#include "format/os/module_path.h"
#include "format/os/socket.h"

namespace kvtrie {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr const char* kServerName = "llama-server";
// The server gets this long to end before it is killed. Its slots have been saved by then.
constexpr auto kStopTimeout = 10s;
// The server listens before it loads its model, and answers 503 meanwhile. So it is never silent
// for this long, however large the model.
constexpr auto kSilenceTimeout = 120s;
constexpr auto kReadyInterval = 20ms;
// The cause of a failed start is looked for in this much of the log's end.
constexpr uint64_t kSearchedLogBytes = 64 << 10;

}  // namespace

std::string find_server(const std::optional<std::string>& given) {
  const std::string name = given.value_or(kServerName);
  std::string program = find_other_program(name);
  if (program.empty() && !given) program = find_program(module_path(kServerName).string());
  if (program.empty()) fail(ErrorKind::kIo, Remedy::kGiveServer, "there is no program {}", name);
  return program;
}

bool is_bundled_server(const std::string& program) {
  std::error_code ignored;
  return std::filesystem::equivalent(program, module_path(kServerName), ignored);
}

int free_server_port() {
  const std::optional<int> port = free_loopback_port();
  if (!port) fail(ErrorKind::kIo, "there is no free port for llama-server on {}", kLoopback);
  return *port;
}

ServerProcess::ServerProcess(const std::vector<std::string>& command, Log log)
    : program_(command.front()),
      log_(log != Log::kKept ? nullptr : local_file_system().create(scratch_path())),
      child_(command, log_.get(), log == Log::kPassedOn) {}

ServerProcess::~ServerProcess() {
  child_.request_stop();
  const auto deadline = Clock::now() + kStopTimeout;
  while (!child_.poll() && Clock::now() < deadline) std::this_thread::sleep_for(5ms);
}

std::optional<std::string> ServerProcess::end() {
  const std::optional<ProcessEnd> end = child_.poll();
  if (!end) return std::nullopt;
  return end->by_signal ? fmt::format("{} was ended by signal {}", program_, end->code)
                        : fmt::format("{} ended with status {}", program_, end->code);
}

std::optional<int> ServerProcess::exit_status() {
  constexpr int kSignalBase = 128;
  const std::optional<ProcessEnd> end = child_.poll();
  if (!end) return std::nullopt;
  return end->code + (end->by_signal ? kSignalBase : 0);
}

// The first error is the cause, and the later ones follow from it.
std::string ServerProcess::cause_in_log() const {
  if (!log_) return "its own lines above say why";
  Bytes tail(std::min(log_->size(), kSearchedLogBytes));
  log_->read(log_->size() - tail.size(), tail);
  std::string_view last = "nothing";
  for (const auto range : std::views::split(text_of(tail), '\n')) {
    const std::string_view line(range.begin(), range.end());
    if (!line.empty()) last = line;
    if (line.find("error") != std::string::npos || line.find(" E ") != std::string::npos) break;
  }
  return fmt::format("its log says: {:.300}", last);
}

void ServerProcess::wait_until_ready(const HttpAddress& address, const Abandoned& is_stopping,
                                     bool may_download) {
  const HttpRequest request{.method = "GET",
                            .target = address.prefix + "/health",
                            .is_abandoned = is_stopping,
                            .timeout = 5s};
  for (Clock::time_point heard = Clock::now(); !is_stopping();
       std::this_thread::sleep_for(kReadyInterval)) {
    if (const std::optional<std::string> how = end())
      fail(ErrorKind::kIo, "{} before it was ready; {}", *how, cause_in_log());
    int status = 0;
    try {
      status = send_request(address, request).status;
    } catch (const Error& error) {
      if (may_download || Clock::now() < heard + kSilenceTimeout) continue;
      fail(ErrorKind::kIo, "{}; llama-server must serve plain HTTP there", error.what());
    }
    // Under a prefix even this route wants the key, which is checked only once the model is loaded.
    if (status == kHttpOk || status == kHttpUnauthorized || status == kHttpForbidden) return;
    if (status != kHttpUnavailable) {
      fail(ErrorKind::kIo, Remedy::kGiveApiPrefix, "{} answers /health with status {}",
           address.url(), status);
    }
    heard = Clock::now();
  }
  fail(ErrorKind::kInterrupted, "interrupted");
}

}  // namespace kvtrie
