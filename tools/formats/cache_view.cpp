#include "tools/formats/cache_view.h"

#include <algorithm>

#include "format/records/row_io.h"
#include "tools/formats/dequantise.h"
#include "tools/formats/gguf/weight_types.h"
#include "tools/formats/llama/stored_state.h"
#include "tools/formats/parsing/skeleton_file.h"
#include "tools/formats/tensors/hdf5_session.h"
#include "tools/formats/tensors/safetensors.h"
#include "tools/formats/tensors/tensor_cache.h"

namespace kvtrie {
namespace {

// Quantised rows wait in memory in batches, which end where segments do.
constexpr uint32_t kBatchPositions = 4 * kMaxBlockRows;
constexpr uint64_t kScratchOffset = uint64_t{1} << 62;

// Keeps what is written from kScratchOffset on.
struct SplitSink final : Sink {
  explicit SplitSink(Sink& other) : sink(other) {}
  void write(uint64_t offset, ByteView bytes) override {
    offset < kScratchOffset ? sink.write(offset, bytes)
                            : MemorySink(scratch).write(offset - kScratchOffset, bytes);
  }

  Sink& sink;
  Bytes scratch;
};

[[noreturn]] void refuse(const Session& session, std::string_view why) {
  fail(ErrorKind::kUnsupported, "'{}' cannot be read as tensors: {}", session.info.name, why);
}

// Returns the bits of a packed code, by layer.
std::map<uint32_t, uint32_t> code_bits_of(SessionReader& reader, const Session& session) {
  std::map<uint32_t, uint32_t> bits;
  const auto is_packed = [](const Section& section) {
    return section.planes.size() > 1 && section.planes[1].role == PlaneRole::kOther;
  };
  if (session.info.format != "safetensors" ||
      std::ranges::none_of(session.layout.sections, is_packed))
    return bits;
  const SkeletonFile file(reader, session);
  const TensorFile content = read_safetensors(file);
  const TensorCache cache = read_mlx_cache(content, file).value_or(TensorCache());
  for (const TensorLayer& layer : cache.layers) bits[layer.index] = layer.code_bits;
  return bits;
}

}  // namespace

CacheView::CacheView(SessionReader& reader, Session session, const ModelIdentity& told)
    : reader_(reader), session_(std::move(session)) {
  if (session_.info.is_tokens_only()) refuse(session_, "it has only its tokens");
  if (session_.info.format == "opaque") refuse(session_, "it is in no format that kvtrie knows");
  if (Hdf5Session::is_needed_for(session_)) {
    hdf5_ = std::make_shared<Hdf5Session>(reader_, session_);
    session_.layout = hdf5_->layout();
  }
  is_llama_format(session_.info.format) ? add_llama(told) : add_tensors();
  if (layers_.empty() && states_.empty()) refuse(session_, "it has no K and V");
  std::ranges::stable_sort(stretches_, {}, &Stretch::first_position);
}

// `stretch` has the section's positions, and the number of its first layer if the planes have none.
void CacheView::add_planes(size_t section, Stretch stretch,
                           const std::function<void(const Plane&, Part&, ViewTensor&)>& describe) {
  const Section& rows = session_.layout.sections[section];
  stretch.section = section;
  const size_t first = stretches_.size();
  for (size_t p = 0; p < rows.planes.size(); ++p) {
    const Plane& plane = rows.planes[p];
    if (plane.role == PlaneRole::kKey) {
      if (plane.heads != 0) stretch.layer = plane.layer;
      stretches_.push_back(stretch);
      ++stretch.layer;
    }
    if (plane.role == PlaneRole::kOther || stretches_.size() == first) continue;
    Stretch& last = stretches_.back();
    const auto [place, is_new] = layers_.try_emplace(last.layer, ViewLayer{.index = last.layer});
    const size_t side = plane.role == PlaneRole::kKey ? 0 : 1;
    ViewTensor tensor{.type = is_float(plane.shape.type) ? plane.shape.type : ElementType::kF32};
    describe(plane, last.parts[side].emplace(Part{.plane = p}), tensor);
    ViewTensor& known = place->second.tensors[side];
    if (known.channels != 0 && std::tie(known.type, known.heads, known.channels) !=
                                   std::tie(tensor.type, tensor.heads, tensor.channels))
      refuse(session_, "a layer has rows of two shapes");
    known = tensor;
    place->second.sliding = place->second.sliding || rows.sliding;
  }
}

void CacheView::add_llama(const ModelIdentity& told) {
  const StoredState stored = StoredState::read(reader_, session_);
  const ModelIdentity& recorded = session_.info.identity;
  const uint32_t heads = told.kv_heads != 0 ? told.kv_heads : recorded.kv_heads;
  const Rotation rotation = told.rotation != Rotation::kUnknown ? told.rotation : recorded.rotation;
  for (const LlamaSection& section : stored.state.body) {
    if (stored.cached_tokens == 0) break;
    const CellGroup& group = section.groups.front();
    for (const TensorRecord& record : group.keys) {
      if (section.recurrent && record.row_bytes != 0) states_.push_back(stored.array_index(record));
    }
    if (section.recurrent || group.keys.empty()) continue;
    if (heads == 0)
      doubt_ = "its number of KV heads was never recorded, so it is given as one; give its model";
    RotationSizes sizes = group.rotation.value_or(RotationSizes());
    if (!group.rotation && stored.state.is_quantised() && rotation != Rotation::kOff) {
      if (heads == 0)
        refuse(session_, "undoing its rotation takes the size of a head; give its model");
      sizes = usual_rotation(group, heads);
      if (rotation == Rotation::kUnknown && sizes != RotationSizes())
        doubt_ =
            "its rotation was never recorded, and is taken to be on, as since llama.cpp build 8619";
    }
    const auto [position, row] = unbroken_start(group);
    add_planes(stored.section_index(group),
               {.layer = static_cast<uint32_t>(layers_.size()),
                .first_row = row,
                .first_position = position,
                .count = group.cells - row},
               [&](const Plane& plane, Part& part, ViewTensor& tensor) {
                 const uint32_t width = plane.shape.width();
                 tensor.heads = heads != 0 && width % heads == 0 ? heads : 1;
                 tensor.channels = width / tensor.heads;
                 part.hadamard = sizes[plane.role == PlaneRole::kKey ? 0 : 1];
                 if (part.hadamard != 0 &&
                     (!std::has_single_bit(part.hadamard) || width % part.hadamard != 0))
                   refuse(session_, "its rotation does not fit its rows");
                 if (part.hadamard != 0) tensor.type = ElementType::kF32;
               });
  }
}

void CacheView::add_tensors() {
  const CacheLayout& layout = session_.layout;
  std::map<uint32_t, uint32_t> bits = code_bits_of(reader_, session_);
  for (size_t s = layout.has_tokens ? 1 : 0; s < layout.sections.size(); ++s) {
    const Section& section = layout.sections[s];
    add_planes(
        s, {.first_position = section.first_position, .count = section.rows},
        [&](const Plane& plane, Part& part, ViewTensor& tensor) {
          tensor.heads = std::max(plane.heads, 1U);
          tensor.channels = plane.shape.width() / tensor.heads;
          if (is_float(plane.shape.type)) return;
          part.code_bits = bits[plane.layer];
          const std::span<const Plane> rest = std::span(section.planes).subspan(part.plane + 1);
          if (part.code_bits == 0 || part.code_bits > 8 || rest.size() < 2 ||
              !is_float(rest[0].shape.type) || rest[1].shape != rest[0].shape ||
              plane.shape.row_bytes * 8 % (part.code_bits * rest[0].shape.width()) != 0 ||
              plane.shape.row_bytes * 8 % (part.code_bits * tensor.heads) != 0)
            refuse(session_, "its K and V are not of f32, f16, bf16, FP8 or mlx's quantised types");
          tensor.channels = plane.shape.row_bytes * 8 / part.code_bits / tensor.heads;
        });
  }
  for (size_t a = 0; a < layout.arrays.size(); ++a) {
    if (is_float(layout.arrays[a].type)) states_.push_back(a);
  }
}

std::vector<ViewLayer> CacheView::layers(uint32_t first, uint32_t end) const {
  std::map<uint32_t, ViewLayer> found = layers_;
  for (const Stretch& stretch : stretches_) {
    std::vector<int32_t>& positions = found[stretch.layer].positions;
    const uint32_t begin = std::max(first, stretch.first_position);
    if (!positions.empty() && std::cmp_greater_equal(positions.back(), begin))
      refuse(session_, "a layer repeats a position");
    for (uint32_t position = begin;
         position < std::min(end, stretch.first_position + stretch.count); ++position)
      positions.push_back(static_cast<int32_t>(position));
  }
  std::vector<ViewLayer> list;
  list.reserve(found.size());
  for (auto& [index, layer] : found) list.push_back(std::move(layer));
  return list;
}

void CacheView::read(std::span<const ViewLayer> layers, Sink& sink) const {
  uint32_t first = UINT32_MAX;
  uint32_t end = 0;
  for (const ViewLayer& layer : layers) {
    if (layer.positions.empty()) continue;
    first = std::min(first, static_cast<uint32_t>(layer.positions.front()));
    end = std::max(end, static_cast<uint32_t>(layer.positions.back()) + 1);
  }
  std::set<size_t> done;
  for (const Stretch& stretch : stretches_) {
    if (!done.insert(stretch.section).second) continue;
    const uint32_t last = std::min(end, stretch.first_position + stretch.count);
    // Each call runs the model from the start.
    const uint32_t step = session_.info.codec == Codec::kModel ? kMaxRows : kBatchPositions;
    for (uint32_t at = std::max(first, stretch.first_position); at < last;
         at = (at / step + 1) * step) {
      naming_damage(fmt::format("'{}'", session_.info.name), [&] {
        read_batch(stretch.section, at, std::min(last, (at / step + 1) * step), layers, sink);
      });
    }
  }
}

void CacheView::read_state(size_t array, uint64_t offset, Sink& sink) const {
  hdf5_ ? hdf5_->read_array(array, offset, sink)
        : reader_.read_array(session_, array, offset, sink);
}

void CacheView::read_batch(size_t section, uint32_t first, uint32_t end,
                           std::span<const ViewLayer> layers, Sink& sink) const {
  const std::vector<Plane>& stored = session_.layout.sections[section].planes;
  Section target{.rows = end - first,
                 .planes = std::vector<Plane>(stored.size()),
                 .order = cells_in_order(end - first)};
  SplitSink split(sink);
  std::vector<std::pair<Part, Plane>> quantised;
  uint32_t first_row = 0;
  for (const Stretch& stretch : stretches_) {
    const auto layer = std::ranges::find(layers, stretch.layer, &ViewLayer::index);
    if (stretch.section != section || layer == layers.end()) continue;
    first_row = stretch.first_row + first - stretch.first_position;
    const auto skipped = static_cast<uint64_t>(
        std::ranges::lower_bound(layer->positions, static_cast<int32_t>(first)) -
        layer->positions.begin());
    for (size_t side = 0; side < 2; ++side) {
      const std::optional<Part>& part = stretch.parts[side];
      if (!part) continue;
      const ViewTensor& tensor = layer->tensors[side];
      const uint32_t head_bytes = tensor.channels * traits(tensor.type).unit_bytes;
      const Plane plane{.shape = {.type = tensor.type, .row_bytes = tensor.heads * head_bytes},
                        .offset = tensor.offset + skipped * head_bytes,
                        .heads = tensor.heads,
                        .head_stride = layer->positions.size() * head_bytes};
      if (plane.shape == stored[part->plane].shape && part->hadamard == 0) {
        target.planes[part->plane] = plane;
        continue;
      }
      quantised.emplace_back(*part, plane);
      for (size_t p = part->plane; p < part->plane + (part->code_bits != 0 ? 3 : 1); ++p) {
        target.planes[p] = {.shape = stored[p].shape,
                            .offset = kScratchOffset + split.scratch.size()};
        split.scratch.resize(split.scratch.size() +
                             size_t{target.rows} * stored[p].shape.row_bytes);
      }
    }
  }
  if (std::ranges::all_of(target.planes,
                          [](const Plane& plane) { return plane.shape.row_bytes == 0; }))
    return;
  hdf5_ ? hdf5_->read_rows(section, first_row, target, split)
        : reader_.read_rows(session_, section, first_row, target, split);
  const auto bytes_at = [&](size_t p) {
    return ByteView(split.scratch)
        .subspan(target.planes[p].offset - kScratchOffset,
                 size_t{target.rows} * stored[p].shape.row_bytes);
  };
  const auto values_at = [&](size_t p) { return widen(stored[p].shape.type, bytes_at(p)); };
  for (const auto& [part, plane] : quantised) {
    std::vector<float> values =
        part.code_bits == 0 ? values_at(part.plane)
                            : unpack_codes(bytes_at(part.plane), part.code_bits,
                                           values_at(part.plane + 1), values_at(part.plane + 2));
    if (part.hadamard != 0) undo_hadamard(values, part.hadamard);
    scatter_rows(sink, target, plane, 0, bytes_of(values));
  }
}

}  // namespace kvtrie
