// The methods of Store that give a session back: as tokens, as tensors, or as a file.

#include <algorithm>

#include "tools/api/states.h"
#include "tools/formats/tensors/tensor_states.h"

namespace kvtrie {
namespace {

// Every matrix begins on a cache line, which also suits any vector instruction.
constexpr uint64_t kMatrixAlignment = 64;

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

Rows rows_of(const CacheView& view, const Selection& selection) {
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

}  // namespace

std::vector<int32_t> Store::tokens(const std::string& name, const std::optional<Model>& model) {
  return state_->call([&] {
    const StoredSession found = state_->session(name, model);
    return naming_damage("'" + name + "'", [&] {
      return SessionReader(*found.archive, state_->runtime).read_tokens(found.session);
    });
  });
}

Rows Store::read(const std::string& name, const Selection& selection,
                 const std::optional<Model>& model) {
  return state_->call([&] {
    const StoredSession found = state_->session(name, model);
    SessionReader reader(*found.archive, state_->runtime);
    Rows rows = rows_of(CacheView(reader, found.session, state_->use(model).identity()), selection);
    state_->note_restored(name);
    return rows;
  });
}

States Store::read_states(const std::string& name, const std::optional<Model>& model) {
  return state_->call([&] {
    const StoredSession found = state_->session(name, model);
    SessionReader reader(*found.archive, state_->runtime);
    StoredStates stored =
        naming_damage("'" + name + "'", [&] { return read_stored_states(reader, found.session); });
    States states{.metadata = std::move(stored.content.metadata)};
    for (const auto& [key, tensor] : stored.content.tensors) {
      states.tensors.push_back({.name = key,
                                .dtype = tensor.dtype,
                                .shape = tensor.shape,
                                .bytes = std::move(stored.values[key])});
    }
    return states;
  });
}

void Store::unpack(const std::string& name, const std::filesystem::path& path,
                   const std::optional<Model>& model) {
  convert(name, path, {.model = model});
}

void Store::convert(const std::string& name, const std::filesystem::path& path,
                    const ConvertOptions& options) {
  state_->call([&] {
    FileSystem& files = local_file_system();
    const ModelSpec model =
        state_->use(options.model).with_layout(rotation_of(options.rotated), options.kv_heads);
    const FileExport exporter({.format = options.format,
                               .prefix_tokens = options.prefix,
                               .streams = options.streams,
                               .transposed = options.transpose_v,
                               .sample = text_unless_empty(options.like)},
                              model, files, state_->repository.notices());
    const StoredSession found = state_->session(name, options.model);
    check_output(files, *found.archive, path, true);
    if (exporter.converts() && files.status(path) &&
        has_archive_magic(*files.open(path, Access::kRead)))
      fail(ErrorKind::kInvalidArgument, "{} is an archive; choose another output", path.string());
    const std::unique_ptr<File> file = files.create(path);
    SessionReader reader(*found.archive, state_->runtime);
    naming_damage("'" + name + "'", [&] {
      exporter.write(reader, found.session, [&](uint64_t size_bytes) -> Sink& {
        file->allocate(size_bytes);
        return *file;
      });
    });
    file->set_modified(found.session.info.modified_ns);
    file->publish(true);
    state_->note_restored(name);
  });
}

}  // namespace kvtrie
