#pragma once

#include "format/container/archive_writer.h"
#include "format/runtime/runtime.h"
#include "tools/api/kvtrie.h"
#include "tools/formats/gguf/gguf_model.h"

namespace kvtrie {

// What the public classes hide. The Python module uses it too.

struct Model::State {
  ModelIdentity identity;
  std::filesystem::path path;
  std::optional<GgufModel> settings;  // if there is a path
};

struct Store::State {
  State(std::filesystem::path where, StoreOptions options);

  // As of its last commit.
  Archive& archive();
  std::unique_ptr<ArchiveWriter> writer(bool create);
  // Also offers the model to the workers. Throws if the session is another's.
  Session session(const std::string& name, const std::optional<Model>& model);

  std::filesystem::path path;
  bool is_remote = false;
  std::mutex mutex;
  Runtime runtime;
  std::unique_ptr<Archive> reader;
  std::optional<FileStatus> status;  // of the file when `reader` was opened
};

struct Inside {
  static const Model::State& of(const Model& model) { return *model.state_; }
  static Store::State& of(Store& store) { return *store.state_; }
};

}  // namespace kvtrie
