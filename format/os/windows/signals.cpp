#include "format/os/signals.h"

#include "format/os/windows/handle.h"

namespace kvtrie {
namespace {

std::atomic<bool> interrupted = false;

// This runs on a thread of its own. Returning FALSE lets the system end the process.
BOOL WINAPI on_console_event(DWORD event) {
  const bool is_first = !interrupted.exchange(true);
  if (event == CTRL_C_EVENT || event == CTRL_BREAK_EVENT) return is_first ? TRUE : FALSE;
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
