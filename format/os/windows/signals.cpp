#include "format/os/signals.h"

#include "format/os/internal.h"
#include "format/os/windows/handle.h"

namespace kvtrie {
namespace {

std::atomic<bool> interrupted = false;
std::atomic<uint64_t> first_seen_ms = 0;

// This runs on a thread of its own. Returning FALSE lets the system end the process.
BOOL WINAPI on_console_event(DWORD event) {
  uint64_t first = 0;
  const bool is_first = first_seen_ms.compare_exchange_strong(first, GetTickCount64());
  interrupted = true;
  if (event == CTRL_C_EVENT || event == CTRL_BREAK_EVENT)
    return is_first || GetTickCount64() - first < kSameRequestMs ? TRUE : FALSE;
  // The window is being closed, and the process would end as soon as this returned. It now has the
  // few seconds that the system allows.
  Sleep(INFINITE);
  return TRUE;
}

}  // namespace

const std::atomic<bool>& catch_interrupts() {
  SetConsoleCtrlHandler(on_console_event, TRUE);
  return interrupted;
}

bool is_interrupted() { return interrupted; }

void reraise_interrupt() {
  if (interrupted) ExitProcess(CONTROL_C_EXIT);
}

}  // namespace kvtrie
