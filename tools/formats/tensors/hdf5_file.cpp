#include "tools/formats/tensors/hdf5_file.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "codec/error.h"
#include "format/os/module_path.h"

namespace kvtrie {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kSignature = "\x89HDF\r\n\x1a\n";

// A file in memory, for what a child reads or writes.
class Message {
 public:
  explicit Message(std::string_view text = {}) : descriptor_(memfd_create("kvtrie", MFD_CLOEXEC)) {
    if (descriptor_ < 0 || pwrite(descriptor_, text.data(), text.size(), 0) != std::ssize(text))
      fail(ErrorKind::kIo, "cannot talk to the HDF5 helper: {}",
           std::generic_category().message(errno));
  }
  ~Message() { close(descriptor_); }
  Message(const Message&) = delete;
  Message& operator=(const Message&) = delete;

  int descriptor() const { return descriptor_; }
  std::string text() const {
    std::string text(static_cast<size_t>(std::max<off_t>(lseek(descriptor_, 0, SEEK_END), 0)), 0);
    text.resize(
        static_cast<size_t>(std::max<ssize_t>(pread(descriptor_, text.data(), text.size(), 0), 0)));
    return text;
  }

 private:
  int descriptor_;
};

// Its answer, which is discarded JSON if it failed or crashed.
Json run_helper(std::vector<std::string> words, int input) {
  words.insert(words.begin(), module_path("kvtrie-hdf5"));
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  const Message output;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output.descriptor(), STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  pid_t child = 0;
  const int error = posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0)
    fail(ErrorKind::kUnsupported, "cannot run {}: {}", words[0],
         std::generic_category().message(error));
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
  }
  return Json::parse(output.text(), nullptr, false);
}

}  // namespace

bool looks_like_hdf5(const Source& file) {
  Bytes start(std::min<uint64_t>(kSignature.size(), file.size()));
  file.read(0, start);
  return text_of(start) == kSignature;
}

TensorFile read_hdf5(const Source& file) {
  if (file.descriptor() < 0) fail(ErrorKind::kCorrupt, "it is given as bytes, not as a file");
  const Json answer = run_helper({"describe"}, file.descriptor());
  if (!answer.is_object()) fail(ErrorKind::kCorrupt, "the HDF5 library cannot read it");
  TensorFile content;
  for (const auto& [name, entry] : answer.items()) {
    content.tensors[name] = {.dtype = entry.at("dtype"),
                             .shape = entry.at("shape"),
                             .offset = entry.at("offset"),
                             .size_bytes = entry.at("size")};
  }
  content.check(kSignature.size(), file.size());
  return content;
}

// The helper lays out a file with holes for the data, and sends what lies between them.
Sink& begin_hdf5(TensorFile& content, const OpenSink& open) {
  Json wanted{{"attributes", content.metadata}, {"datasets", Json::object()}};
  for (const auto& [name, tensor] : content.tensors)
    wanted["datasets"][name] = {{"dtype", tensor.dtype}, {"shape", tensor.shape}};
  const Message request(wanted.dump(-1, ' ', false, Json::error_handler_t::replace));
  const std::filesystem::path folder = scratch_path().parent_path();
  const Json answer = run_helper({"create", folder}, request.descriptor());
  if (!answer.is_object())
    fail(ErrorKind::kIo, "cannot lay out an HDF5 file in {}; set TMPDIR to another folder",
         folder.string());
  for (auto& [name, tensor] : content.tensors) tensor.offset = answer.at("offsets").at(name);
  Sink& file = open(answer.at("size"));
  for (const Json& part : answer.at("parts")) file.write(part.at(0), part.at(1).get<Bytes>());
  return file;
}

}  // namespace kvtrie
