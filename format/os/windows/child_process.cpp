#include "format/os/child_process.h"

#include <array>
#include <cstdlib>
#include <ranges>

#include "codec/error.h"
#include "format/os/internal.h"
#include "format/os/windows/handle.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

// A shell on Linux reports this status for a program that was killed.
constexpr UINT kKilled = 137;

// Quotes a word so that the C runtime of the child reads it back unchanged. Backslashes are special
// only before a quote.
std::string quoted(const std::string& word) {
  std::string text = "\"";
  size_t backslashes = 0;
  for (const char c : word) {
    if (c == '"') text.append(backslashes + 1, '\\');
    backslashes = c == '\\' ? backslashes + 1 : 0;
    text += c;
  }
  return text.append(backslashes, '\\') + '"';
}

std::wstring widened(const std::string& text) {
  std::wstring wide(text.size(), 0);
  const auto size = static_cast<int>(text.size());
  wide.resize(
      static_cast<size_t>(MultiByteToWideChar(CP_UTF8, 0, text.data(), size, wide.data(), size)));
  return wide;
}

// The job holds the process and all that it starts. They are killed when its handle is closed,
// which the system does when this process ends, however it ends.
struct Started {
  Handle process;
  Handle job;
};

// The child inherits its three standard streams, and nothing else.
Started start(const std::vector<std::string>& command, std::array<HANDLE, 3> streams, DWORD flags) {
  const auto check = [&](BOOL result) {
    if (const DWORD error = error_of(result)) fail_io("start", command[0], error);
  };
  const Handle nothing = open_existing("NUL", GENERIC_READ | GENERIC_WRITE);
  std::array<Handle, 3> copies;
  for (size_t i = 0; i < streams.size(); ++i) {
    if (streams[i] != nullptr) copies[i] = duplicate(streams[i], true);
    if (!copies[i]) copies[i] = duplicate(nothing.get(), true);
    streams[i] = copies[i].get();
  }
  SIZE_T size = 0;
  InitializeProcThreadAttributeList(nullptr, 1, 0, &size);
  std::vector<char> attributes(size);
  STARTUPINFOEXW startup{
      .StartupInfo = {.cb = sizeof startup,
                      .dwFlags = STARTF_USESTDHANDLES,
                      .hStdInput = streams[0],
                      .hStdOutput = streams[1],
                      .hStdError = streams[2]},
      .lpAttributeList = reinterpret_cast<LPPROC_THREAD_ATTRIBUTE_LIST>(attributes.data())};
  check(InitializeProcThreadAttributeList(startup.lpAttributeList, 1, 0, &size));
  const std::unique_ptr<_PROC_THREAD_ATTRIBUTE_LIST, void (*)(LPPROC_THREAD_ATTRIBUTE_LIST)> owner(
      startup.lpAttributeList, DeleteProcThreadAttributeList);
  check(UpdateProcThreadAttribute(owner.get(), 0, PROC_THREAD_ATTRIBUTE_HANDLE_LIST,
                                  static_cast<void*>(streams.data()), sizeof streams, nullptr,
                                  nullptr));

  Started started{.job = Handle(CreateJobObjectW(nullptr, nullptr))};
  JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits{
      .BasicLimitInformation = {.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE}};
  check(SetInformationJobObject(started.job.get(), JobObjectExtendedLimitInformation, &limits,
                                sizeof limits));

  std::string line;
  for (const std::string& word : command) line += (line.empty() ? "" : " ") + quoted(word);
  PROCESS_INFORMATION created{};
  check(CreateProcessW(widened(command[0]).c_str(), widened(line).data(), nullptr, nullptr, TRUE,
                       flags | CREATE_SUSPENDED | EXTENDED_STARTUPINFO_PRESENT, nullptr, nullptr,
                       &startup.StartupInfo, &created));
  started.process = Handle(created.hProcess);
  const Handle thread(created.hThread);
  if (const DWORD error = error_of(AssignProcessToJobObject(started.job.get(), created.hProcess))) {
    TerminateProcess(created.hProcess, kKilled);
    fail_io("start", command[0], error);
  }
  ResumeThread(thread.get());
  return started;
}

// A file's own handle takes only overlapped calls, which a child does not make.
Handle stream_of(const Source& file, DWORD access) {
  return Handle(ReOpenFile(handle_of(file.descriptor()), access, kShareAll, 0));
}

// A new file has a temporary name until it is published, and any file may have been renamed.
fs::path current_path_of(const Source& file) {
  std::wstring path(kLongestPath, 0);
  path.resize(GetFinalPathNameByHandleW(handle_of(file.descriptor()), path.data(), kLongestPath,
                                        FILE_NAME_OPENED));
  if (path.empty())
    fail(ErrorKind::kIo, "cannot find the path of an open file: {}",
         describe_error(GetLastError()));
  return path;
}

// A batch file is never taken, since its interpreter would read the arguments as commands.
std::string find_program_if(const std::string& name,
                            const std::function<bool(const fs::path&)>& is_wanted) {
  const bool has_suffix = _stricmp(fs::path(name).extension().string().c_str(), ".exe") == 0;
  const fs::path file = has_suffix ? name : name + ".exe";
  const auto will_do = [&](const fs::path& path) {
    std::error_code ignored;
    return fs::is_regular_file(path, ignored) && is_wanted(path);
  };
  if (file.has_parent_path()) return will_do(file) ? file.string() : "";
  // Programs are often unpacked into one folder here, which is on no PATH.
  const char* const path = std::getenv("PATH");
  std::string folders =
      fmt::format("{};{}", path != nullptr ? path : "", own_binary().parent_path().string());
  std::erase(folders, '"');
  for (const auto folder : std::views::split(folders, ';')) {
    const fs::path found = fs::path(folder.begin(), folder.end()) / file;
    if (!folder.empty() && will_do(found)) return found.string();
  }
  return {};
}

}  // namespace

std::string find_program(const std::string& name) {
  return find_program_if(name, [](const fs::path&) { return true; });
}

std::string find_other_program(const std::string& name) {
  return find_program_if(name, [](const fs::path& file) {
    std::error_code ignored;
    return !fs::equivalent(file, own_binary(), ignored);
  });
}

// Windows has no exec, so this process waits for the other, and ends as it did.
void replace_process(const std::vector<std::string>& command) {
  const Started started = start(command,
                                {GetStdHandle(STD_INPUT_HANDLE), GetStdHandle(STD_OUTPUT_HANDLE),
                                 GetStdHandle(STD_ERROR_HANDLE)},
                                0);
  WaitForSingleObject(started.process.get(), INFINITE);
  DWORD status = 1;
  GetExitCodeProcess(started.process.get(), &status);
  ExitProcess(status);
}

std::string run_helper(std::vector<std::string> command, std::string_view input,
                       const std::vector<const Source*>& files) {
  for (const Source* const file : files) command.push_back(current_path_of(*file).string());
  // With files for its streams, neither process can wait for the other.
  const std::unique_ptr<File> in = local_file_system().create(scratch_path());
  const std::unique_ptr<File> out = local_file_system().create(scratch_path());
  in->write(0, bytes_of(input));
  const Handle reader = stream_of(*in, GENERIC_READ);
  const Handle writer = stream_of(*out, GENERIC_WRITE);
  const Started started = start(command, {reader.get(), writer.get(), nullptr}, 0);
  WaitForSingleObject(started.process.get(), INFINITE);
  Bytes output(out->size());
  out->read(0, output);
  return std::string(text_of(output));
}

ChildProcess::ChildProcess(const std::vector<std::string>& command, const Source* log,
                           bool keeps_streams) {
  const Handle appender =
      log != nullptr ? stream_of(*log, FILE_APPEND_DATA | SYNCHRONIZE) : Handle();
  const HANDLE errors = appender ? appender.get() : GetStdHandle(STD_ERROR_HANDLE);
  const HANDLE output = keeps_streams ? GetStdHandle(STD_OUTPUT_HANDLE) : errors;
  Started started = start(command, {nullptr, output, errors}, CREATE_NEW_PROCESS_GROUP);
  id_ = number_of(started.process.release());
  job_ = number_of(started.job.release());
}

ChildProcess::~ChildProcess() {
  const Started owner{.process = Handle(handle_of(id_)), .job = Handle(handle_of(job_))};
  request_stop();
  WaitForSingleObject(owner.process.get(), INFINITE);
}

std::optional<ProcessEnd> ChildProcess::poll() {
  if (!end_ && WaitForSingleObject(handle_of(id_), 0) == WAIT_OBJECT_0) {
    DWORD status = 0;
    GetExitCodeProcess(handle_of(id_), &status);
    end_ = ProcessEnd{.code = static_cast<int>(status)};
    TerminateJobObject(handle_of(job_), kKilled);
  }
  return end_;
}

void ChildProcess::request_stop() {
  if (!poll()) TerminateJobObject(handle_of(job_), kKilled);
}

}  // namespace kvtrie
