#pragma once

#include <mutex>

#include "tools/api/kvtrie.h"
#include "tools/api/remedies.h"
#include "tools/library/repository.h"

namespace kvtrie {

// This is what the public classes hide. The Python module uses it too.

// Ends the pool's threads when it goes out of scope, since the caller of an API may fork.
class PoolStopper {
 public:
  explicit PoolStopper(ThreadPool& pool) : pool_(pool) {}
  ~PoolStopper() { pool_.stop(); }
  PoolStopper(const PoolStopper&) = delete;
  PoolStopper& operator=(const PoolStopper&) = delete;

 private:
  ThreadPool& pool_;
};

struct Model::State {
  ModelSpec spec;
};

struct Store::State {
  State(const std::filesystem::path& path, StoreOptions options);
  State(std::unique_ptr<File> remote, StoreOptions options);

  // Runs one public call. Calls take turns, and an error gets its remedy in the caller's terms.
  template <class Work>
  auto call(const Work& work) {
    const std::scoped_lock lock(mutex);
    const PoolStopper stopper(runtime.pool);
    try {
      return work();
    } catch (const RemediableError& error) {
      throw Error(error.kind(), explain(error, wording));
    }
  }

  // Offers the model to the codecs, and returns it, or the spec of no model.
  const ModelSpec& use(const std::optional<Model>& model);
  // Throws if there is no such session, or if it is another model's.
  StoredSession session(const std::string& name, const std::optional<Model>& model);
  // Counts a use if the session is the one that the last search found.
  void note_restored(const std::string& name);
  // This is Store::verify, with whatever model has been offered.
  std::vector<std::string> damaged_sessions();
  RepositoryOptions repository_options();

  std::mutex mutex;
  RemedyWording wording = cpp_remedy;
  std::vector<std::string> warnings;
  std::string last_found;  // This is empty if there is none.
  Runtime runtime;
  Repository repository;
};

struct Inside {
  static const ModelSpec& of(const Model& model) { return model.state_->spec; }
  static Store::State& of(Store& store) { return *store.state_; }
};

// These translate between the public types and the library's.
Entry entry_of(const SessionInfo& info);
inline Rotation rotation_of(std::optional<bool> rotated) {
  if (!rotated) return Rotation::kUnknown;
  return *rotated ? Rotation::kOn : Rotation::kOff;
}
inline std::optional<std::string> text_unless_empty(const std::filesystem::path& path) {
  return path.empty() ? std::nullopt : std::optional(path.string());
}

}  // namespace kvtrie
