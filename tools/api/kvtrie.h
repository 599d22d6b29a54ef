#pragma once

// kvtrie's C++ API. Link the CMake target kvtrie::kvtrie. All failures are a kvtrie::Error.
//
// A Store does what the commands do, through the same library. What this header declares is only
// ever added to, and its structs keep their layout, so a program need not be compiled again.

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
  std::string codec = "exact";   // or lossy, model or tokens
  std::string quality = "high";  // medium or low, for lossy
  int level = 6;                 // from 1, the fastest, to 9; `model` is smallest at 9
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
  std::string dtype;  // f32, f16, bf16, f8_e4m3 or f8_e5m2; quantised rows are given as f32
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

// A tensor that sums up the whole sequence, such as a recurrent state.
struct StateTensor {
  std::string name;
  std::string dtype;  // as safetensors names it
  std::vector<uint64_t> shape;
  std::vector<uint8_t> bytes;
};

struct States {
  std::vector<StateTensor> tensors;
  std::map<std::string, std::string> metadata;  // the file's
};

// Which sessions may supply a prefix. Each level takes in those before it.
enum class Trust : uint8_t {
  kComputed,  // by a model that kvtrie ran
  kImported,  // from a file
  kLossy,     // lossy sessions, and those that continue one
  kAny,       // also those that may be context-shifted, or have no recorded model
};

// All that an archive knows of a session.
struct EntryDetails {
  Entry entry;
  std::string origin;           // computed, imported, continued or shifted
  std::optional<float> max_kl;  // for a lossy session, the divergence that was asked for
  uint64_t stored_bytes = 0;    // all that it needs, whether or not that is shared
  uint64_t own_bytes = 0;       // what removing it, and no other, would free
  int64_t modified_ns = 0;      // of its file; all times count from 1970
  int64_t stored_s = 0;
  std::optional<int64_t> last_used_s;
  uint64_t uses = 0;
};

struct Inventory {
  std::vector<EntryDetails> sessions;
  std::vector<std::string> damaged;  // sessions whose records cannot be read
  uint64_t archive_bytes = 0;
  uint64_t source_bytes = 0;
  uint64_t reclaimable_bytes = 0;         // what `compact` would free
  std::map<std::string, uint64_t> bytes;  // by what they hold, such as rows or profiles
};

struct CheckOptions {
  std::vector<std::string> names;  // With none, all sessions are checked, and the index.
  std::optional<Model> model;      // The `model` codec needs it.
  bool quick = false;              // This checks only checksums.
};

struct Checked {
  std::map<std::string, std::string> damaged;  // the cause, by the session's name
  std::vector<std::string> without_model;      // Only their checksums could be checked.
  bool index_damaged = false;
  bool records_lost = false;
  bool ok = false;  // There is none of the above.
};

struct LabelOptions {
  std::optional<Model> model;
  std::map<std::string, std::string> labels;  // An empty value removes its label.
  std::optional<std::string> origin;          // Nothing else makes a session more trusted.
  std::optional<bool> rotated;                // whether a quantised cache is Hadamard-rotated
  uint32_t kv_heads = 0;                      // where no model tells it
};

struct CompactOptions {
  std::optional<uint64_t> max_bytes;  // Sessions are evicted until the archive is no larger.
  std::vector<std::string> pins;      // These are never evicted.
  bool dry_run = false;
  // Any of these recodes the sessions in `names`, or else all, as in AddOptions.
  std::optional<std::string> codec;
  std::optional<std::string> quality;
  std::optional<int> level;
  std::filesystem::path profile;
  std::vector<std::string> names;
  std::optional<Model> model;
  bool in_place = false;  // Holes are punched in the file, and nothing is copied.
};

struct Compacted {
  std::vector<std::string> evicted;
  std::vector<std::string> reduced;  // to their tokens, in place of being evicted
  uint64_t sessions_kept = 0;
  uint64_t bytes_before = 0;
  uint64_t archive_bytes = 0;  // After a dry run this is an estimate.
};

struct CopyOptions {
  std::vector<std::string> names;  // With none, all sessions are copied.
  std::optional<Model> model;      // Cutting a block of the `model` codec needs it.
  bool overwrite = false;          // for `copy` and `repair`: an existing file
  bool replace = false;            // for `copy_into`: a session of the same name and other bytes
};

struct Copied {
  std::vector<std::string> names;
  std::vector<std::string> lost;  // Only `repair` leaves sessions out.
  uint64_t archive_bytes = 0;
  uint64_t bytes_added = 0;
};

struct ConvertOptions {
  std::optional<std::string> format;  // safetensors, hdf5, ggsq2, ggsq3 or ggsq4
  std::optional<uint32_t> prefix;     // only so many of the first tokens
  // These three are for slot files. `like` is any one that the target server saved.
  std::optional<uint32_t> streams;
  std::optional<bool> transpose_v;
  std::filesystem::path like;
  std::optional<Model> model;
  std::optional<bool> rotated;  // These two are as in LabelOptions.
  uint32_t kv_heads = 0;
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
  // This also removes the sessions' sidecars. `compact` gives the space back.
  void remove(std::span<const std::string> names);
  std::vector<Entry> label(std::span<const std::string> names, const LabelOptions& options);

  // The session of that model, or of no recorded one, that can be continued from the most of these
  // tokens.
  std::optional<Prefix> longest_prefix(std::span<const int32_t> tokens,
                                       const std::optional<Model>& model, bool exact_only = false);
  // The same search under a level of trust, as the commands make it. It passes over damaged rows.
  std::optional<Prefix> find_prefix(std::span<const int32_t> tokens,
                                    const std::optional<Model>& model,
                                    Trust trust = Trust::kImported);
  // Eviction spares sessions that are used. Reading or unpacking the session that the last search
  // found counts as a use, and this counts any other. A use that cannot be recorded now, as the
  // archive is busy or read-only, is no error.
  void note_use(const std::string& name);

  // These throw if the session is recorded as another model's. The `model` codec needs one.
  std::vector<int32_t> tokens(const std::string& name, const std::optional<Model>& model = {});
  // Decodes only the blocks that the selection needs.
  Rows read(const std::string& name, const Selection& selection = {},
            const std::optional<Model>& model = {});
  // Decodes what a safetensors file holds beside its rows. It is empty for any other format.
  States read_states(const std::string& name, const std::optional<Model>& model = {});
  // The file as it was added. It appears only once it is whole, and replaces any other.
  void unpack(const std::string& name, const std::filesystem::path& path,
              const std::optional<Model>& model = {});

  // As `unpack`, but the file is made for another program or server.
  void convert(const std::string& name, const std::filesystem::path& path,
               const ConvertOptions& options);

  // Decodes everything, and returns the names of the sessions that are damaged. Throws if there is
  // no archive. It also throws rather than return none while anything else is wrong or unchecked.
  std::vector<std::string> verify();
  // The same as a report, with the model that some sessions need.
  Checked check(const CheckOptions& options = {});
  Inventory inspect();

  // Writes the archive anew without what was removed, and may evict or recode sessions.
  Compacted compact(const CompactOptions& options = {});
  // The first writes a new archive. The second adds to another, in one commit, sharing rows with
  // it.
  Copied copy(const std::filesystem::path& path, const CopyOptions& options = {});
  Copied copy_into(const std::filesystem::path& other, const CopyOptions& options = {});
  // Writes a new archive of every session that still decodes. It takes no names.
  Copied repair(const std::filesystem::path& path, const CopyOptions& options = {});

  // Returns what the commands would have warned of, in the calls since the last time.
  std::vector<std::string> take_warnings();

 private:
  friend struct Inside;
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace kvtrie
