// This is the process's own environment, modules and share of the machine.

#include "format/os/this_process.h"

#include <bit>
#include <cstdlib>
#include <thread>

#include "codec/error.h"
#include "format/os/internal.h"
#include "format/os/library.h"
#include "format/os/processors.h"
#include "format/os/resources.h"
#include "format/os/windows/handle.h"

namespace kvtrie {
namespace {

// Handles have no limit worth the name, so this is what Linux usually allows.
constexpr uint64_t kOpenFiles = uint64_t{1} << 19;

}  // namespace

// An empty value removes the variable.
void set_environment(const char* name, const char* value) { _putenv_s(name, value); }

void set_environment_default(const char* name, const char* value) {
  if (std::getenv(name) == nullptr) set_environment(name, value);
}

std::filesystem::path user_cache_folder() {
  const char* const folder = std::getenv("LOCALAPPDATA");
  return folder != nullptr ? folder : "";
}

std::filesystem::path own_binary() {
  static const char kAnchor = 0;
  HMODULE module = nullptr;
  GetModuleHandleExA(
      GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
      &kAnchor, &module);
  std::wstring path(kLongestPath, 0);
  path.resize(GetModuleFileNameW(module, path.data(), kLongestPath));
  return path;
}

// The only module is the linked engine, which is built for Linux.
void* load_function(const std::filesystem::path& /*module*/, const char* /*function*/,
                    bool /*shares_symbols*/, std::string_view what) {
  fail(ErrorKind::kUnsupported, "cannot load {}: on Windows, kvtrie uses a llama-server", what);
}

size_t usable_processors() {
  DWORD_PTR allowed = 0;
  DWORD_PTR all = 0;
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
  return allowed != all ? static_cast<size_t>(std::popcount(allowed))
                        : std::thread::hardware_concurrency();
}

uint64_t available_memory() {
  MEMORYSTATUSEX memory{.dwLength = sizeof memory};
  return GlobalMemoryStatusEx(&memory) != FALSE ? memory.ullAvailPhys : 0;
}

uint64_t allocatable_memory() { return UINT64_MAX; }

std::optional<std::filesystem::path> memory_folder() { return std::nullopt; }

uint64_t raise_open_file_limit() { return kOpenFiles; }

// A stack takes memory only as it is used, and address space has no limit here.
void economise_on_threads() {}

// The threads that this one starts do not inherit it.
void lower_thread_priority() {
  SetThreadPriority(GetCurrentThread(), THREAD_PRIORITY_BELOW_NORMAL);
}

}  // namespace kvtrie
