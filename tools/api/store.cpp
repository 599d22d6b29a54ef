#include <algorithm>
#include <set>

#include "format/container/profile_file.h"
#include "format/session/verify.h"
#include "tools/api/states.h"
#include "tools/api/virtual_files.h"
#include "tools/formats/cache_format.h"
#include "tools/formats/cache_view.h"
#include "tools/formats/gguf/fingerprint.h"
#include "tools/formats/gguf/gguf_weights.h"
#include "tools/formats/gguf/model_fit.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMatrixAlignment = 64;

// Stands for one that has not been created yet.
std::unique_ptr<File> empty_archive(const fs::path& path) {
  std::unique_ptr<File> file = local_file_system().create(path);
  write_empty_header(*file);
  return file;
}

ModelIdentity identity_of(const std::optional<Model>& model) {
  return model ? Inside::of(*model).identity : ModelIdentity();
}

Entry entry_of(const SessionInfo& info) {
  return {.name = info.name,
          .format = info.format,
          .codec = std::string(traits(info.codec).name),
          .tokens = info.tokens,
          .source_bytes = info.source_bytes,
          .model_name = info.identity.name,
          .model_fingerprint = info.identity.is_known() ? to_hex(info.identity.weights) : "",
          .labels = info.labels};
}

CodingOptions coding_of(const AddOptions& options) {
  const auto* const quality = std::ranges::find_if(
      kQualities, [&](const Quality& known) { return options.quality == known.name; });
  const bool is_lossy = options.codec == traits(Codec::kLossy).name;
  if (!is_lossy && options.codec != traits(Codec::kExact).name)
    fail(ErrorKind::kInvalidArgument, "the codec is exact or lossy here, not '{}'", options.codec);
  if (quality == kQualities.end())
    fail(ErrorKind::kInvalidArgument, "the quality is high, medium or low, not '{}'",
         options.quality);
  if (options.level < 1 || options.level > kHighestLevel)
    fail(ErrorKind::kInvalidArgument, "the level is 1 to {}, not {}", kHighestLevel, options.level);
  return {.codec = is_lossy ? Codec::kLossy : Codec::kExact,
          .level = options.level,
          .max_kl = is_lossy ? quality->kl : 0};
}

Added add_one(const NewEntry& entry, const Source& file, int64_t modified_ns,
              const AddOptions& options, SessionWriter& writer) {
  const std::string owner = fmt::format("'{}'", entry.name);
  if (file.size() == 0) fail(ErrorKind::kCorrupt, "the file of {} is empty", owner);
  Import import = import_file(file);
  if (entry.tokens) import.give_tokens(*entry.tokens, owner);
  SessionInfo& info = import.info;
  if (options.model) {
    const auto& model = Inside::of(*options.model);
    if (const std::optional<GgufModel>& settings = model.settings) {
      refuse_misfit(
          import.llama ? misfit(*settings, *import.llama) : misfit(*settings, import.layout), owner,
          model.path.string());
      refuse_misfit(misfit(*settings, import.tokens), owner, model.path.string());
    }
    const Rotation recorded = std::exchange(info.identity, model.identity).rotation;
    info.identity.rotation = recorded;
  }
  info.name = entry.name;
  info.labels = entry.labels;
  info.modified_ns = modified_ns;
  info.stored_s = now_s();
  if (entry.continues_lossy) info.origin = std::max(info.origin, Origin::kContinued);
  const PackResult result = import.pack(file, writer, options.replace);
  return {.entry = entry_of(result.info),
          .shared_tokens = result.shared_tokens,
          .warning = import.warning};
}

std::vector<ViewLayer> select(const CacheView& view, const Selection& selection) {
  std::vector<ViewLayer> all = view.layers(selection.first_position, selection.end_position);
  if (!selection.layers) return all;
  for (const uint32_t index : *selection.layers) {
    if (std::ranges::count(all, index, &ViewLayer::index) == 0)
      fail(ErrorKind::kInvalidArgument, "'{}' has no K and V of layer {}", view.session().info.name,
           index);
  }
  std::erase_if(all, [&](const ViewLayer& layer) {
    return std::ranges::count(*selection.layers, layer.index) == 0;
  });
  return all;
}

}  // namespace

Model Model::of(const fs::path& path) {
  Runtime runtime(0);
  Fingerprinted read = fingerprint_model(path, runtime);
  Model model;
  model.state_ = std::make_shared<State>(State{.identity = read.identity(path),
                                               .path = fs::absolute(path),
                                               .settings = std::move(read.model)});
  return model;
}

Model Model::with_id(std::string_view id, std::string name) {
  Model model;
  model.state_ = std::make_shared<State>(
      State{.identity = {.weights = digest_of(bytes_of(id)), .name = std::move(name)}});
  return model;
}

std::string Model::fingerprint() const { return to_hex(state_->identity.weights); }
std::string Model::name() const { return state_->identity.name; }

Store::State::State(fs::path where, StoreOptions options)
    : path(std::move(where)), runtime(options.threads) {
  if (options.on_progress)
    runtime.progress.listen(
        {.on_advance = [hear = std::move(options.on_progress)](uint64_t) { hear(); }});
}

Archive& Store::State::archive() {
  if (is_remote) return *reader;
  if (const std::optional<FileStatus> now = local_file_system().status(path);
      !reader || now != status) {
    reader = std::make_unique<Archive>(now ? local_file_system().open(path, Access::kRead)
                                           : empty_archive(path));
    status = now;
  }
  return *reader;
}

std::unique_ptr<ArchiveWriter> Store::State::writer(bool create) {
  if (is_remote)
    fail(ErrorKind::kUnsupported, "{} can only be read; change a local copy, and upload that",
         path.string());
  reader.reset();
  return ArchiveWriter::open(path, {.create = create});
}

Session Store::State::session(const std::string& name, const std::optional<Model>& model) {
  Archive& opened = archive();
  const SessionEntry entry = opened.require_session(name);
  Session found = naming_damage("'" + name + "'", [&] { return opened.read_session(entry); });
  if (!model) return found;
  const auto& given = Inside::of(*model);
  if (found.info.identity.is_known() && !found.info.identity.is_same_model(given.identity))
    fail(ErrorKind::kModelMismatch, "'{}' was made by {}, not {}", name,
         found.info.identity.describe(), given.identity.describe());
  if (given.settings && !given.settings->is_folder && !runtime.models.has_model(given.identity))
    runtime.models.offer({.identity = given.identity,
                          .open = [file = given.path] { return open_gguf_weights(file, {}); }});
  return found;
}

Store::Store(const fs::path& path, StoreOptions options)
    : state_(std::make_unique<State>(fs::absolute(path), std::move(options))) {
  state_->archive();
}

Store::Store(RangeReader reader, StoreOptions options)
    : state_(std::make_unique<State>(reader.name, std::move(options))) {
  state_->is_remote = true;
  state_->reader = std::make_unique<Archive>(std::make_unique<RemoteFile>(std::move(reader)));
}

Store::~Store() = default;

std::vector<Entry> Store::list() {
  const std::scoped_lock lock(state_->mutex);
  Archive& archive = state_->archive();
  std::vector<Entry> entries;
  for (const SessionEntry& entry : archive.sessions())
    entries.push_back(
        naming_damage("'" + entry.name + "'", [&] { return entry_of(archive.read_info(entry)); }));
  return entries;
}

std::optional<Entry> Store::find(const std::string& name) {
  const std::scoped_lock lock(state_->mutex);
  Archive& archive = state_->archive();
  const std::optional<SessionEntry> entry = archive.find_session(name);
  return entry ? std::optional(entry_of(archive.read_info(*entry))) : std::nullopt;
}

std::vector<Added> Store::add(std::span<const NewEntry> entries, const AddOptions& options) {
  const std::scoped_lock lock(state_->mutex);
  CodingOptions coding = coding_of(options);
  std::set<std::string_view> names;
  for (const NewEntry& entry : entries) {
    check_new_name(entry.name);
    if (!names.insert(entry.name).second)
      fail(ErrorKind::kInvalidArgument, "two sessions would be named '{}'", entry.name);
  }
  std::optional<ProfileFile> profile;
  if (!options.profile.empty()) {
    coding.profile = &profile.emplace(
        ProfileFile::read(*local_file_system().open(options.profile, Access::kRead)));
    if (!profile->profile().serves(identity_of(options.model))) {
      fail(ErrorKind::kModelMismatch, "{} was trained for {}, not {}", options.profile.string(),
           profile->profile().identity.describe(), identity_of(options.model).describe());
    }
  }
  std::vector<Added> added;
  const std::unique_ptr<ArchiveWriter> archive = state_->writer(true);
  archive->transact([&] {
    added.clear();
    SessionWriter writer(*archive, state_->runtime, coding);
    for (const NewEntry& entry : entries) {
      if (entry.path.empty()) {
        added.push_back(add_one(entry, PiecesSource(entry.pieces), now_ns(), options, writer));
        continue;
      }
      const std::unique_ptr<File> file = local_file_system().open(entry.path, Access::kRead);
      const FileStatus before = file->status();
      if (before.is_same_file(archive->file().status()))
        fail(ErrorKind::kInvalidArgument, "{} is the archive itself", entry.path.string());
      added.push_back(add_one(entry, *file, before.modified_ns, options, writer));
      if (file->status() != before)
        fail(ErrorKind::kIo, "{} changed while it was being added", entry.path.string());
    }
  });
  return added;
}

void Store::remove(std::span<const std::string> names) {
  const std::scoped_lock lock(state_->mutex);
  const std::unique_ptr<ArchiveWriter> archive = state_->writer(false);
  archive->transact([&] {
    SessionWriter writer(*archive, state_->runtime);
    for (const std::string& name : std::set(names.begin(), names.end())) writer.remove(name);
  });
}

std::optional<Prefix> Store::longest_prefix(std::span<const int32_t> tokens,
                                            const std::optional<Model>& model, bool exact_only) {
  const std::scoped_lock lock(state_->mutex);
  Archive& archive = state_->archive();
  SessionReader reader(archive, state_->runtime);
  const auto usable = [&](const Session& session, uint32_t common) -> uint32_t {
    if (session.info.origin == Origin::kShifted || (exact_only && session.info.has_lossy_past()))
      return 0;
    try {
      return format_of(session.info)
          .restorable_tokens(reader, session, usable_tokens(session.info, common), 0);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kCorrupt && error.kind() != ErrorKind::kUnsupported) throw;
      return 0;
    }
  };
  const std::optional<PrefixMatch> match =
      TokenIndex(archive, reader).longest_prefix(identity_of(model), tokens, usable);
  if (!match) return std::nullopt;
  return Prefix{.name = match->session.info.name,
                .tokens = match->tokens,
                .is_lossy = match->session.info.has_lossy_past()};
}

std::vector<int32_t> Store::tokens(const std::string& name, const std::optional<Model>& model) {
  const std::scoped_lock lock(state_->mutex);
  const Session session = state_->session(name, model);
  return naming_damage("'" + name + "'", [&] {
    return SessionReader(*state_->reader, state_->runtime).read_tokens(session);
  });
}

Rows Store::read(const std::string& name, const Selection& selection,
                 const std::optional<Model>& model) {
  const std::scoped_lock lock(state_->mutex);
  Session session = state_->session(name, model);
  SessionReader reader(*state_->reader, state_->runtime);
  const CacheView view(reader, std::move(session), identity_of(model));
  std::vector<ViewLayer> layers = select(view, selection);
  uint64_t size = 0;
  for (ViewLayer& layer : layers) {
    for (ViewTensor& tensor : layer.tensors) {
      tensor.offset = size;
      size += (tensor.size_bytes(layer.positions.size()) + kMatrixAlignment - 1) /
              kMatrixAlignment * kMatrixAlignment;
    }
  }
  const auto storage = std::make_shared<Scratch<uint8_t>>();
  const ByteSpan bytes = storage->take(std::max<uint64_t>(size, 1));
  MemorySink sink(bytes);
  view.read(layers, sink);
  Rows rows{.warning = view.doubt(), .storage = storage};
  for (const ViewLayer& layer : layers) {
    const auto matrix_of = [&](const ViewTensor& tensor) {
      return Matrix{.dtype = std::string(traits(tensor.type).name),
                    .heads = tensor.heads,
                    .channels = tensor.channels,
                    .bytes = std::as_writable_bytes(
                        bytes.subspan(tensor.offset, tensor.size_bytes(layer.positions.size())))};
    };
    rows.layers.push_back({.index = layer.index,
                           .positions = layer.positions,
                           .keys = matrix_of(layer.tensors[0]),
                           .values = matrix_of(layer.tensors[1])});
  }
  return rows;
}

void Store::unpack(const std::string& name, const fs::path& path,
                   const std::optional<Model>& model) {
  const std::scoped_lock lock(state_->mutex);
  const Session session = state_->session(name, model);
  const std::optional<FileStatus> taken = local_file_system().status(path);
  if (taken && state_->status && taken->is_same_file(*state_->status))
    fail(ErrorKind::kInvalidArgument, "{} is the archive itself", path.string());
  const std::unique_ptr<File> file = local_file_system().create(path);
  file->allocate(session.info.source_bytes);
  naming_damage("'" + name + "'",
                [&] { SessionReader(*state_->reader, state_->runtime).unpack(session, *file); });
  file->set_modified(session.info.modified_ns);
  file->publish(true);
}

std::vector<std::string> Store::verify() {
  const std::scoped_lock lock(state_->mutex);
  Archive& archive = state_->archive();
  archive.check_index();
  if (archive.health().commits_lost || archive.health().records_lost)
    fail(ErrorKind::kCorrupt, Remedy::kRepair, "{} has lost records", state_->path.string());
  std::vector<std::string> names;
  for (const DamagedSession& damaged :
       find_damaged(archive, state_->runtime, archive.sessions(), VerifyDepth::kContent))
    names.push_back(damaged.name);
  return names;
}

}  // namespace kvtrie
