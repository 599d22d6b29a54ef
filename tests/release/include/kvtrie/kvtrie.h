#pragma once

// kvtrie's C++ API. Link the CMake target kvtrie::kvtrie. All failures are a kvtrie::Error.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "codec/error_type.h"

namespace kvtrie {

// What a cache was computed by.
class Model {
 public:
  // A GGUF file or a Hugging Face folder. Its weights are hashed once, and the hash is kept.
  static Model of(const std::filesystem::path& path);
  // One that the caller tells from others by `id`. The name is only shown.
  static Model with_id(std::string_view id, std::string name);

  std::string fingerprint() const;
  std::string name() const;

 private:
  friend struct Inside;
  struct State;
  Model() = default;

  std::shared_ptr<const State> state_;
};

struct Entry {
  std::string name;
  std::string format;  // ggsq, ggsn, safetensors, hdf5 or opaque
  std::string codec;
  std::optional<uint32_t> tokens;
  uint64_t source_bytes = 0;
  std::string model_name;  // both are empty if no model was recorded
  std::string model_fingerprint;
  std::map<std::string, std::string> labels;
};

struct NewEntry {
  std::string name;
  // The file, or else its bytes, in any number of pieces. They must not change during the call.
  std::filesystem::path path;
  std::vector<std::span<const std::byte>> pieces;
  std::optional<std::vector<int32_t>> tokens;  // for a file that has none
  std::map<std::string, std::string> labels;
  bool continues_lossy = false;  // it was computed on from a lossy session
};

struct AddOptions {
  std::optional<Model> model;
  bool replace = false;
  std::string codec = "exact";   // or lossy
  std::string quality = "high";  // medium or low, for lossy
  int level = 6;                 // from 1, the fastest, to 9
  std::filesystem::path profile;
};

struct Added {
  Entry entry;
  uint32_t shared_tokens = 0;
  std::string warning;  // if the file was not all understood
};

struct Prefix {
  std::string name;
  uint32_t tokens = 0;
  bool is_lossy = false;  // or it continues a lossy session
};

struct Selection {
  std::optional<std::vector<uint32_t>> layers;
  uint32_t first_position = 0;
  uint32_t end_position = UINT32_MAX;
};

// K or V as heads x positions x channels.
struct Matrix {
  std::string dtype;  // f32, f16 or bf16; quantised rows are given as f32
  uint32_t heads = 0;
  uint32_t channels = 0;  // 0 for a V that the cache does not have
  std::span<std::byte> bytes;
};

struct Layer {
  uint32_t index = 0;
  std::vector<int32_t> positions;  // rising
  Matrix keys;
  Matrix values;
};

struct Rows {
  std::vector<Layer> layers;
  std::string warning;            // what had to be assumed
  std::shared_ptr<void> storage;  // owns the matrices' bytes
};

// An archive that is not a local file. `read` fills all the bytes or throws, on any thread.
struct RangeReader {
  std::string name;
  uint64_t size_bytes = 0;
  std::function<void(uint64_t offset, std::span<std::byte> bytes)> read;
};

struct StoreOptions {
  size_t threads = 0;  // 0 for one a core
  // Called often during long work, on any thread. It stops the work by throwing.
  std::function<void()> on_progress;
};

// An archive. Each call sees the last commit, whichever process made it, and holds the writer's
// lock only while it changes something. Calls from several threads take turns.
class Store {
 public:
  // The first `add` creates the file.
  explicit Store(const std::filesystem::path& path, StoreOptions options = {});
  // It can only be read.
  explicit Store(RangeReader reader, StoreOptions options = {});
  ~Store();
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;

  std::vector<Entry> list();
  std::optional<Entry> find(const std::string& name);
  // Each is one commit: all or nothing.
  std::vector<Added> add(std::span<const NewEntry> entries, const AddOptions& options = {});
  void remove(std::span<const std::string> names);

  // The session of that model, or of no recorded one, that can be continued from the most of these
  // tokens.
  std::optional<Prefix> longest_prefix(std::span<const int32_t> tokens,
                                       const std::optional<Model>& model, bool exact_only = false);

  // These throw if the session is recorded as another model's. The `model` codec needs one.
  std::vector<int32_t> tokens(const std::string& name, const std::optional<Model>& model = {});
  // Decodes only the blocks that the selection needs.
  Rows read(const std::string& name, const Selection& selection = {},
            const std::optional<Model>& model = {});
  // The file as it was added. It appears only once it is whole, and replaces any other.
  void unpack(const std::string& name, const std::filesystem::path& path,
              const std::optional<Model>& model = {});

  // Decodes everything, and returns the names of the sessions that are damaged.
  std::vector<std::string> verify();

 private:
  friend struct Inside;
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace kvtrie
