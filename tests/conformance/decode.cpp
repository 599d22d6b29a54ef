// kvtrie_decode ARCHIVE FOLDER [--model GGUF] [RoPE flags]: decodes every session with every SIMD
// target, into the files FOLDER/TARGET/N, where N counts the sessions by name. It needs so little
// that `./run matrix` can build it with each compiler, and for another CPU.

#include <fstream>

#include "format/session/session_reader.h"
#include "tools/formats/gguf/gguf_weights.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

using Flags = std::map<std::string, std::string>;

std::unique_ptr<const ModelWeights> open_model(const Flags& flags) {
  RopeOverrides rope;
  for (const auto& [flag, value] : flags) {
    if (flag == "--rope-scaling") rope.scaling = value;
    if (flag == "--rope-freq-base") rope.freq_base = std::stof(value);
    if (flag == "--rope-scale") rope.freq_scale = 1 / std::stof(value);
  }
  return open_gguf_weights(flags.at("--model"), rope);
}

Bytes decoded(Archive& archive, const Session& session, const Flags& flags,
              const Kernels& kernels) {
  Runtime runtime(2, kernels);
  runtime.models.offer(
      {.identity = session.info.identity, .open = [&] { return open_model(flags); }});
  SessionReader reader(archive, runtime);
  if (session.info.is_tokens_only()) {
    const std::vector<Token> tokens = reader.read_tokens(session);
    return {bytes_of(tokens).begin(), bytes_of(tokens).end()};
  }
  Bytes file(session.info.source_bytes);
  MemorySink sink(file);
  reader.unpack(session, sink);
  return file;
}

void decode_all(const fs::path& path, const fs::path& folder, const Flags& flags) {
  for (const Kernels& kernels : all_kernels()) {
    Archive archive(local_file_system().open(path, Access::kRead));
    fs::create_directories(folder / kernels.target);
    size_t number = 0;
    for (const SessionEntry& entry : archive.sessions()) {
      std::ofstream(folder / kernels.target / std::to_string(number++), std::ios::binary)
          << text_of(decoded(archive, archive.read_session(entry), flags, kernels));
    }
  }
}

}  // namespace
}  // namespace kvtrie

int main(int count, char** words) try {
  if (count < 3) throw std::runtime_error("usage: kvtrie_decode ARCHIVE FOLDER [FLAG VALUE]...");
  kvtrie::Flags flags;
  for (int i = 3; i + 1 < count; i += 2) flags[words[i]] = words[i + 1];
  kvtrie::decode_all(words[1], words[2], flags);
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
