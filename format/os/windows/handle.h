#pragma once

// This is what the files of this folder share. Narrow text is UTF-8 throughout, since the program's
// manifest makes that its code page.

#include <windows.h>

#include <filesystem>
#include <string>
#include <utility>

#include "format/os/file.h"

namespace kvtrie {

// With this, others may read, write, rename and remove a file while it is open, as on Linux.
constexpr DWORD kShareAll = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
// No path is longer, in units of UTF-16.
constexpr DWORD kLongestPath = 32'768;

// Owns a handle, or none.
class Handle {
 public:
  Handle() = default;
  explicit Handle(HANDLE value) : value_(value != INVALID_HANDLE_VALUE ? value : nullptr) {}
  Handle(Handle&& other) noexcept : value_(other.release()) {}
  Handle& operator=(Handle&& other) noexcept {
    std::swap(value_, other.value_);
    return *this;
  }
  ~Handle() {
    if (value_ != nullptr) CloseHandle(value_);
  }

  explicit operator bool() const { return value_ != nullptr; }
  HANDLE get() const { return value_; }
  HANDLE release() { return std::exchange(value_, nullptr); }

 private:
  HANDLE value_ = nullptr;
};

// A handle has only 32 significant bits, so it can stand where POSIX has a number.
inline int number_of(HANDLE handle) { return HandleToLong(handle); }
inline HANDLE handle_of(int64_t number) { return LongToHandle(static_cast<LONG>(number)); }

// Returns 0 if a call that gave `result` has succeeded, and else its error number.
inline DWORD error_of(BOOL result) { return result != FALSE ? 0 : GetLastError(); }
inline bool is_missing(DWORD error) {
  return error == ERROR_FILE_NOT_FOUND || error == ERROR_PATH_NOT_FOUND;
}
// A file system answers a request that it does not know with one of these.
inline bool is_unsupported(DWORD error) {
  return error == ERROR_INVALID_FUNCTION || error == ERROR_NOT_SUPPORTED ||
         error == ERROR_INVALID_PARAMETER || error == ERROR_CALL_NOT_IMPLEMENTED;
}

std::string describe_error(DWORD error);
[[noreturn]] void fail_io(std::string_view action, const std::filesystem::path& path,
                          DWORD error = GetLastError());

// Opens a file or a folder that exists, and shares it with all.
Handle open_existing(const std::filesystem::path& path, DWORD access, DWORD flags = 0);
// Returns another handle for the same object.
Handle duplicate(HANDLE handle, bool is_inherited);

// Returns a File for a regular file that is open already. Errors call it `name`.
std::unique_ptr<File> adopt_file(Handle handle, const std::filesystem::path& name);

// Returns whether `catch_interrupts` has caught one.
bool is_interrupted();

}  // namespace kvtrie
