#include "format/os/output_stream.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <system_error>

#include "codec/error.h"
#include "format/os/posix/descriptor.h"
#include "format/os/posix/local_file.h"
#include "format/os/posix/system_calls.h"

namespace kvtrie {
namespace {

#ifdef O_DIRECT
constexpr int kSequentialFlags = O_APPEND | O_DIRECT;
#else
constexpr int kSequentialFlags = O_APPEND;
#endif

class DescriptorStream final : public OutputStream {
 public:
  // The stream closes `owned`, if that is given.
  DescriptorStream(int descriptor, std::string name, Descriptor owned = Descriptor())
      : descriptor_(descriptor), name_(std::move(name)), owned_(std::move(owned)) {}

  void write(ByteView bytes) override {
    const size_t sent = send(bytes.size(), [&](size_t done) {
      return ::write(descriptor_, bytes.data() + done, bytes.size() - done);
    });
    if (sent < bytes.size()) {
      fail(ErrorKind::kIo, "cannot write to {}: {}", name_, std::generic_category().message(errno));
    }
  }

  // What send_file does not take is left to `write`. So this works on any kind of stream, and a
  // real error is reported in one place.
  void write_from(const Source& file, uint64_t offset, size_t size_bytes) override {
    widen_pipe(descriptor_);
    const size_t sent = send(size_bytes, [&](size_t done) {
      return send_file(descriptor_, file.descriptor(), offset + done, size_bytes - done);
    });
    if (sent < size_bytes) OutputStream::write_from(file, offset + sent, size_bytes - sent);
  }

  std::unique_ptr<File> as_empty_file() override {
    // With O_APPEND, a write would go to the end whatever its offset.
    struct stat info{};
    if (fstat(descriptor_, &info) != 0 || !S_ISREG(info.st_mode) || info.st_size != 0 ||
        !is_writable() || (fcntl(descriptor_, F_GETFL) & kSequentialFlags) != 0 ||
        lseek(descriptor_, 0, SEEK_CUR) != 0)
      return nullptr;
    Descriptor copy(fcntl(descriptor_, F_DUPFD_CLOEXEC, 0));
    return copy ? adopt_file(std::move(copy), name_) : nullptr;
  }

  void skip_to_end() override { lseek(descriptor_, 0, SEEK_END); }

  bool is_terminal() const override { return isatty(descriptor_) != 0; }

 private:
  bool is_writable() const { return (fcntl(descriptor_, F_GETFL) & O_ACCMODE) != O_RDONLY; }

  // Repeats `call(bytes sent so far)` until all are sent or it fails. Returns how many were sent.
  template <class Call>
  size_t send(size_t size_bytes, const Call& call) const {
    size_t done = 0;
    while (done < size_bytes) {
      if (const ssize_t more = call(done); more > 0) {
        done += static_cast<size_t>(more);
        continue;
      } else if (more == 0) {
        errno = EIO;
      }
      pollfd ready{.fd = descriptor_, .events = POLLOUT, .revents = 0};
      if (errno == EAGAIN && poll(&ready, 1, -1) >= 0) continue;
      if (errno == EINTR) fail(ErrorKind::kInterrupted, "interrupted");
      break;
    }
    return done;
  }

  int descriptor_;
  std::string name_;
  Descriptor owned_;
};

}  // namespace

OutputStream& standard_output() {
  static DescriptorStream stream(STDOUT_FILENO, "standard output");
  return stream;
}

OutputStream& standard_error() {
  static DescriptorStream stream(STDERR_FILENO, "standard error");
  return stream;
}

std::unique_ptr<OutputStream> open_output_stream(const std::filesystem::path& path) {
  Descriptor device(open(path.c_str(), O_WRONLY | O_CLOEXEC | O_NOCTTY));
  if (!device && errno == EINTR) fail(ErrorKind::kInterrupted, "interrupted");
  if (!device) {
    fail(ErrorKind::kIo, "cannot write to {}: {}", path.string(),
         std::generic_category().message(errno));
  }
  const int number = device.get();
  return std::make_unique<DescriptorStream>(number, path.string(), std::move(device));
}

void reserve_standard_streams() {
  for (int descriptor = 0; descriptor <= STDERR_FILENO; ++descriptor) {
    if (fcntl(descriptor, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

}  // namespace kvtrie
