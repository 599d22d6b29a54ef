// kvtrie_decode MODEL ARCHIVE FOLDER: decodes every session with every SIMD target, into the files
// FOLDER/TARGET/N, where N counts the sessions by name. It needs so little that `./run matrix` can
// build it with each compiler, and for another CPU.

#include <fstream>

#include "format/session_reader.h"
#include "tools/interchange/gguf_weights.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

Bytes decoded(Archive& archive, const Session& session, const fs::path& model,
              const Kernels& kernels) {
  Workers workers(2, kernels);
  workers.set_model(
      {.identity = session.info.identity, .open = [&] { return open_gguf_weights(model); }});
  SessionReader reader(archive, workers);
  if (session.info.is_tokens_only()) {
    const std::vector<Token> tokens = reader.read_tokens(session);
    return {bytes_of(tokens).begin(), bytes_of(tokens).end()};
  }
  Bytes file(session.info.source_bytes);
  MemorySink sink(file);
  reader.unpack(session, sink);
  return file;
}

void decode_all(const fs::path& model, const fs::path& path, const fs::path& folder) {
  for (const Kernels& kernels : all_kernels()) {
    Archive archive(local_file_system().open(path, Access::kRead));
    fs::create_directories(folder / kernels.target);
    size_t number = 0;
    for (const SessionEntry& entry : archive.sessions()) {
      std::ofstream(folder / kernels.target / std::to_string(number++), std::ios::binary)
          << text_of(decoded(archive, archive.read_session(entry), model, kernels));
    }
  }
}

}  // namespace
}  // namespace kvtrie

int main(int count, char** words) try {
  if (count != 4) throw std::runtime_error("usage: kvtrie_decode MODEL ARCHIVE FOLDER");
  kvtrie::decode_all(words[1], words[2], words[3]);
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
