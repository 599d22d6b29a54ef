#include "format/os/output_stream.h"

#include <fcntl.h>
#include <io.h>

#include <algorithm>
#include <cstdio>
#include <mutex>

#include "codec/error.h"
#include "format/os/windows/handle.h"

namespace kvtrie {
namespace {

// A pipe refuses a write that is much larger.
constexpr size_t kMostBytesAtOnce = size_t{1} << 20;

// Returns how much of the text is left without a UTF-8 character that its end cuts short.
size_t whole_characters(std::string_view text) {
  for (size_t have = 1; have < 4 && have <= text.size(); ++have) {
    const int ones = std::countl_one(static_cast<unsigned char>(text[text.size() - have]));
    if (ones != 1) return text.size() - (static_cast<size_t>(ones) > have ? have : 0);
  }
  return text.size();
}

class HandleStream final : public OutputStream {
 public:
  // The stream closes `owned`, if that is given.
  HandleStream(HANDLE handle, std::string name, Handle owned = Handle())
      : handle_(handle), name_(std::move(name)), owned_(std::move(owned)) {
    DWORD mode = 0;
    is_console_ = GetConsoleMode(handle_, &mode) != FALSE;
    // The progress line is drawn with escape sequences.
    if (is_console_) SetConsoleMode(handle_, mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING);
  }

  void write(ByteView bytes) override {
    while (!bytes.empty()) {
      const ByteView piece = bytes.first(std::min(bytes.size(), kMostBytesAtOnce));
      auto done = static_cast<DWORD>(piece.size());
      const DWORD error = is_console_
                              ? write_to_console(piece)
                              : error_of(WriteFile(handle_, piece.data(), done, &done, nullptr));
      if (error != 0) fail(ErrorKind::kIo, "cannot write to {}: {}", name_, describe_error(error));
      bytes = bytes.subspan(done);
    }
  }

  bool is_terminal() const override { return is_console_; }

 private:
  // A console takes UTF-16 whatever its code page. A token may end within a character, whose first
  // bytes then wait for the next write.
  DWORD write_to_console(ByteView bytes) {
    const std::scoped_lock lock(mutex_);
    pending_ += text_of(bytes);
    const auto whole = static_cast<int>(whole_characters(pending_));
    std::wstring wide(pending_.size(), 0);
    const int size = MultiByteToWideChar(CP_UTF8, 0, pending_.data(), whole, wide.data(), whole);
    pending_.erase(0, static_cast<size_t>(whole));
    DWORD done = 0;
    return error_of(WriteConsoleW(handle_, wide.data(), static_cast<DWORD>(size), &done, nullptr));
  }

  HANDLE handle_;
  std::string name_;
  Handle owned_;
  bool is_console_ = false;
  std::mutex mutex_;
  std::string pending_;
};

}  // namespace

OutputStream& standard_output() {
  static HandleStream stream(GetStdHandle(STD_OUTPUT_HANDLE), "standard output");
  return stream;
}

OutputStream& standard_error() {
  static HandleStream stream(GetStdHandle(STD_ERROR_HANDLE), "standard error");
  return stream;
}

std::unique_ptr<OutputStream> open_output_stream(const std::filesystem::path& path) {
  Handle device = open_existing(path, GENERIC_WRITE);
  if (!device) fail_io("write to", path);
  const HANDLE handle = device.get();
  return std::make_unique<HandleStream>(handle, path.string(), std::move(device));
}

// A file that is opened later never takes the place of a standard stream here. But the C library
// would change the input's line ends, and stop at a Ctrl-Z.
void reserve_standard_streams() { _setmode(_fileno(stdin), _O_BINARY); }

}  // namespace kvtrie
