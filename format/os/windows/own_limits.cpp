#include "format/os/own_limits.h"

#include <windows.h>

namespace kvtrie {
namespace {

void CALLBACK end_process(void* /*context*/, BOOLEAN /*has_fired*/) {
  TerminateProcess(GetCurrentProcess(), EXIT_FAILURE);
}

}  // namespace

// The job lasts for as long as a process is in it.
void limit_own_memory(uint64_t size_bytes) {
  const HANDLE job = CreateJobObjectW(nullptr, nullptr);
  JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits{
      .BasicLimitInformation = {.LimitFlags = JOB_OBJECT_LIMIT_PROCESS_MEMORY},
      .ProcessMemoryLimit = size_bytes};
  SetInformationJobObject(job, JobObjectExtendedLimitInformation, &limits, sizeof limits);
  AssignProcessToJobObject(job, GetCurrentProcess());
  CloseHandle(job);
}

void disable_crash_reports() { SetErrorMode(SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX); }

void set_watchdog(std::chrono::seconds time) {
  static HANDLE timer = nullptr;
  if (timer != nullptr) DeleteTimerQueueTimer(nullptr, timer, nullptr);
  const auto delay_ms = static_cast<DWORD>(std::chrono::milliseconds(time).count());
  CreateTimerQueueTimer(&timer, nullptr, end_process, nullptr, delay_ms, 0, WT_EXECUTEONLYONCE);
}

}  // namespace kvtrie
