#include "tools/formats/tensor_export.h"

#include <algorithm>

#include "tools/formats/gguf/weight_types.h"
#include "tools/formats/tensors/hdf5_file.h"
#include "tools/formats/tensors/safetensors.h"

namespace kvtrie {
namespace {

constexpr std::array kSides{"keys", "values"};

Tensor list_of(ElementType type, uint64_t size_bytes) {
  return {
      .dtype = dtype_of(type), .shape = {values_in(type, size_bytes)}, .size_bytes = size_bytes};
}

std::string name_of(const ViewLayer& layer, const char* part) {
  return fmt::format("layers.{}.{}", layer.index, part);
}

// The programs that read HDF5 do not know FP8, so such values are written as f32, which is exact.
ElementType exported_type(ElementType type, TensorFormat format) {
  return format == TensorFormat::kHdf5 && is_fp8(type) ? ElementType::kF32 : type;
}

void write_state(const CacheView& view, size_t index, const Tensor& tensor, Sink& file) {
  const Array& array = view.session().layout.arrays[index];
  if (tensor.element_type() == array.type) return view.read_state(index, tensor.offset, file);
  Bytes stored(array.size_bytes);
  MemorySink sink(stored);
  view.read_state(index, 0, sink);
  const std::vector<float> values = widen(array.type, stored);
  file.write(tensor.offset, bytes_of(values));
}

// Returns the number of tokens that the file is to have.
uint32_t length_for(const CacheView& view, std::optional<uint32_t> wanted) {
  const SessionInfo& info = view.session().info;
  uint32_t length = 0;
  bool is_whole = view.states().empty();
  for (const ViewLayer& layer : view.layers()) {
    length = std::max(length, static_cast<uint32_t>(layer.positions.back()) + 1);
    is_whole = is_whole && std::cmp_equal(layer.positions.back() + 1, layer.positions.size());
  }
  if (length == 0) length = info.tokens.value_or(0);
  if (wanted > length)
    fail(ErrorKind::kInvalidArgument, Remedy::kShortenPrefix, "'{}' has only {} tokens", info.name,
         length);
  if (wanted.value_or(length) < length && !is_whole) {
    fail(ErrorKind::kUnsupported,
         "'{}' cannot be cut to a prefix: it has a recurrent state, or a window that has moved on",
         info.name);
  }
  return wanted.value_or(length);
}

}  // namespace

void export_tensors(SessionReader& reader, const CacheView& view, std::optional<uint32_t> tokens,
                    TensorFormat format, const OpenSink& open) {
  const Session& session = view.session();
  const uint32_t length = length_for(view, tokens);
  std::vector<ViewLayer> layers = view.layers(0, length);
  std::map<std::string, std::vector<int32_t>> lists;
  if (std::vector<Token> ids = reader.read_tokens(session); !ids.empty()) {
    ids.resize(std::min<size_t>(ids.size(), length));
    lists["tokens"] = std::move(ids);
  }
  TensorFile content{.metadata = {{"source_format", session.info.format}}};
  if (session.info.identity.is_known())
    content.metadata["model"] = session.info.identity.describe();
  for (ViewLayer& layer : layers) {
    if (layer.sliding || layer.positions.front() != 0)
      lists[name_of(layer, "positions")] = layer.positions;
    for (size_t side = 0; side < 2; ++side) {
      ViewTensor& tensor = layer.tensors[side];
      if (tensor.channels == 0) continue;
      tensor.type = exported_type(tensor.type, format);
      content.tensors[name_of(layer, kSides[side])] = {
          .dtype = dtype_of(tensor.type),
          .shape = {tensor.heads, layer.positions.size(), tensor.channels},
          .size_bytes = tensor.size_bytes(layer.positions.size())};
    }
  }
  for (const auto& [name, list] : lists)
    content.tensors[name] = list_of(ElementType::kI32, bytes_of(list).size());
  for (size_t i = 0; i < view.states().size(); ++i) {
    const Array& array = session.layout.arrays[view.states()[i]];
    const ElementType type = exported_type(array.type, format);
    content.tensors[fmt::format("states.{}", i)] =
        list_of(type, values_in(array.type, array.size_bytes) * traits(type).unit_bytes);
  }

  Sink& file =
      format == TensorFormat::kHdf5 ? begin_hdf5(content, open) : begin_safetensors(content, open);
  for (const auto& [name, list] : lists) file.write(content.tensors[name].offset, bytes_of(list));
  for (size_t i = 0; i < view.states().size(); ++i)
    write_state(view, view.states()[i], content.tensors[fmt::format("states.{}", i)], file);
  for (ViewLayer& layer : layers) {
    for (size_t side = 0; side < 2; ++side)
      layer.tensors[side].offset = content.tensors[name_of(layer, kSides[side])].offset;
  }
  view.read(layers, file);
}

}  // namespace kvtrie
