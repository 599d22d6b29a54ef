#include "tools/formats/gguf/fingerprint.h"

#include <chrono>
#include <cstdlib>

#include "format/os/this_process.h"
#include "format/records/limits.h"
#include "tools/formats/gguf/model_folder.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kPieceBytes = uint64_t{1} << 20;
// A file changed within one tick of the file system's clock could change again unnoticed.
constexpr std::chrono::milliseconds kSettledAfter{20};

fs::path cache_folder() {
  const fs::path caches = user_cache_folder();
  return caches.empty() ? caches : caches / "kvtrie" / "fingerprints";
}

Bytes cache_entry(const FileStatus& status, Digest digest) {
  Bytes bytes;
  ByteWriter out(bytes);
  write_digest(digest, out);
  out.u64(status.size_bytes);
  out.u64(static_cast<uint64_t>(status.modified_ns));
  out.u64(static_cast<uint64_t>(status.changed_ns));
  out.u64(checksum_of(bytes));
  return bytes;
}

// The cache only saves time, so no trouble with it is an error.
std::optional<Digest> recall(const fs::path& entry, const FileStatus& status) try {
  Bytes bytes = cache_entry(status, {});
  local_file_system().open(entry, Access::kRead)->read(0, bytes);
  ByteReader in(bytes, "a cached fingerprint");
  const Digest digest = read_digest(in);
  return bytes == cache_entry(status, digest) ? std::optional(digest) : std::nullopt;
} catch (const Error&) {
  return std::nullopt;
}

bool remember(const fs::path& entry, const FileStatus& status, Digest digest) try {
  std::error_code ignored;
  fs::create_directories(entry.parent_path(), ignored);
  const std::unique_ptr<File> file = local_file_system().create(entry);
  file->write(0, cache_entry(status, digest));
  return file->publish(true);
} catch (const Error&) {
  return false;
}

Digest weights_digest(const File& file, uint64_t data_offset, Runtime& runtime) {
  const FileStatus status = file.status();
  const fs::path folder = cache_folder();
  const fs::path entry = folder / fmt::format("{:x}-{:x}", status.device, status.inode);
  if (const std::optional<Digest> known = folder.empty() ? std::nullopt : recall(entry, status))
    return *known;

  const auto age = std::chrono::system_clock::now().time_since_epoch() -
                   std::chrono::nanoseconds(status.changed_ns);
  const uint64_t size = status.size_bytes - std::min(data_offset, status.size_bytes);
  std::vector<Digest> pieces((size + kPieceBytes - 1) / kPieceBytes);
  runtime.workers.run(pieces.size(), [&](size_t i, Workspace& space) {
    const ByteSpan bytes = space.content.take(std::min(kPieceBytes, size - i * kPieceBytes));
    file.read(data_offset + i * kPieceBytes, bytes);
    pieces[i] = digest_of(bytes);
    runtime.progress.check_cancelled();
  });
  if (file.status() != status)
    fail(ErrorKind::kIo, "{} changed while it was being read", file.path().string());
  const Digest digest = digest_of(bytes_of(pieces));
  if (!folder.empty() && age > kSettledAfter) remember(entry, status, digest);
  return digest;
}

Fingerprinted fingerprint_file(const fs::path& path, Runtime& runtime) {
  const std::unique_ptr<File> file = local_file_system().open(path, Access::kRead);
  Fingerprinted result;
  try {
    result.model = read_gguf(*file);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kCorrupt) throw;
    fail(ErrorKind::kUnsupported, "{} is not a GGUF model: {}", path.string(), error.what());
  }
  result.fingerprint = result.model.header_digest;
  result.fingerprint += weights_digest(*file, result.model.data_offset, runtime);
  return result;
}

// These are llama.cpp's names for the values of `general.file_type`.
constexpr auto kFileTypes = std::to_array<std::string_view>(
    {"F32",   "F16",     "Q4_0",   "Q4_1",   "",       "",        "",       "Q8_0",   "Q5_0",
     "Q5_1",  "Q2_K",    "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S",  "Q4_K_M", "Q5_K_S", "Q5_K_M",
     "Q6_K",  "IQ2_XXS", "IQ2_XS", "Q2_K_S", "IQ3_XS", "IQ3_XXS", "IQ1_S",  "IQ4_NL", "IQ3_S",
     "IQ3_M", "IQ2_S",   "IQ2_M",  "IQ4_XS", "IQ1_M",  "BF16",    "",       "",       "",
     "TQ1_0", "TQ2_0",   "MXFP4",  "NVFP4",  "Q1_0",   "Q2_0",    "F8_E4M3"});

// All quantisations of a model have the same name in their files, so the type is added.
std::string name_with_type(const GgufModel& model) {
  const uint64_t type = model.number("file_type", kFileTypes.size());
  const std::string_view word = type < kFileTypes.size() ? kFileTypes[type] : "";
  if (word.empty() || model.name.ends_with(word)) return model.name;
  return fmt::format("{} {}", model.name.substr(0, kMaxLabelBytes - word.size() - 1), word);
}

}  // namespace

ModelIdentity Fingerprinted::identity(const fs::path& path) const {
  const fs::path whole = fs::weakly_canonical(path);
  const fs::path own = whole.has_filename() ? whole : whole.parent_path();
  // The hub's cache names a folder after its commit.
  const bool is_snapshot = own.parent_path().filename() == "snapshots";
  const fs::path name = !model.is_folder
                            ? path.stem()
                            : (is_snapshot ? own.parent_path().parent_path() : own).filename();
  return {.weights = fingerprint,
          .name = model.name.empty() ? name.string() : name_with_type(model),
          .kv_heads = static_cast<uint32_t>(
              model.number("attention.head_count_kv", model.number("attention.head_count")))};
}

Fingerprinted fingerprint_model(const fs::path& path, Runtime& runtime) {
  if (std::error_code ignored; fs::is_directory(path, ignored)) {
    Fingerprinted result{.model = read_model_config(path)};
    result.fingerprint = result.model.header_digest;
    for (const fs::path& file : weight_files_in(path))
      result.fingerprint +=
          weights_digest(*local_file_system().open(file, Access::kRead), 0, runtime);
    return result;
  }
  Fingerprinted result = fingerprint_file(path, runtime);
  const std::vector<fs::path> files = gguf_files(path, result.model.files);
  for (const fs::path& other : std::span(files).subspan(1))
    result.fingerprint += fingerprint_file(other, runtime).fingerprint;
  return result;
}

}  // namespace kvtrie
