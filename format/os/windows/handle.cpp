#include "format/os/windows/handle.h"

#include <system_error>

#include "format/os/internal.h"

namespace kvtrie {

std::string describe_error(DWORD error) {
  std::string text = std::system_category().message(static_cast<int>(error));
  return text.erase(text.find_last_not_of(". \r\n") + 1);
}

void fail_io(std::string_view action, const std::filesystem::path& path, DWORD error) {
  fail_on_file(action, path, describe_error(error),
               error == ERROR_DISK_FULL || error == ERROR_HANDLE_DISK_FULL ||
                   error == ERROR_DISK_QUOTA_EXCEEDED);
}

Handle open_existing(const std::filesystem::path& path, DWORD access, DWORD flags) {
  return Handle(CreateFileW(path.c_str(), access, kShareAll, nullptr, OPEN_EXISTING,
                            flags | FILE_FLAG_BACKUP_SEMANTICS, nullptr));
}

Handle duplicate(HANDLE handle, bool is_inherited) {
  HANDLE copy = nullptr;
  DuplicateHandle(GetCurrentProcess(), handle, GetCurrentProcess(), &copy, 0,
                  is_inherited ? TRUE : FALSE, DUPLICATE_SAME_ACCESS);
  return Handle(copy);
}

}  // namespace kvtrie
