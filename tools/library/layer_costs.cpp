#include "tools/library/layer_costs.h"

#include <algorithm>
#include <numeric>

#include "format/session/session_reader.h"
#include "format/trie/section_path.h"
#include "tools/formats/llama/llama_state.h"

namespace kvtrie {
namespace {

struct Tally {
  double bytes = 0;
  double values = 0;

  double bits() const { return values == 0 ? 0 : 8 * bytes / values; }
};

// Returns the size of each plane's first rows, when they are coded alone.
std::vector<double> sample_sizes(SessionReader& reader, const Session& session, size_t index) {
  const Section& section = session.layout.sections[index];
  Section sample{.rows = std::min(section.rows, segment_grid(section.plane_shapes()))};
  sample.order = cells_in_order(sample.rows);
  Bytes content(sample.rows * section.row_bytes());
  uint64_t offset = 0;
  for (const Plane& plane : section.planes)
    sample.planes.push_back(
        {.shape = plane.shape,
         .offset = std::exchange(offset, offset + uint64_t{sample.rows} * plane.shape.row_bytes)});
  MemorySink sink(content);
  reader.read_rows(session, index, 0, sample, sink);
  BlockEncoder encoder;
  std::vector<double> sizes;
  for (const Plane& plane : sample.planes) {
    const BlockShape shape{.planes = std::span(&plane.shape, 1), .rows = sample.rows};
    sizes.push_back(static_cast<double>(
        encoder.encode(shape, ByteView(content).subspan(plane.offset, shape.size_bytes())).size()));
  }
  return sizes;
}

std::vector<double> plane_bytes(Archive& archive, std::span<const Span> spans,
                                std::span<const double> weights) {
  std::vector<double> bytes(weights.size());
  for (const Piece& piece : pieces_of(archive, spans)) {
    size_t first = 0;
    for (const Band& band : piece.segment->bands) {
      const std::optional<RecordHeader> block = archive.find_block(band.block);
      if (!block || band.planes > weights.size() - first)
        fail(ErrorKind::kCorrupt, "a block is missing");
      const std::span<const double> own = weights.subspan(first, band.planes);
      const double unit = double{1} * block->payload_bytes * piece.count / piece.segment->rows /
                          std::reduce(own.begin(), own.end());
      for (const double weight : own) bytes[first++] += unit * weight;
    }
  }
  return bytes;
}

LayerCosts measure(Archive& archive, Runtime& runtime, const Session& session) {
  const bool splits = session.info.codec == Codec::kExact;
  SessionReader reader(archive, runtime);
  std::map<uint32_t, std::array<Tally, 2>> layers;
  Tally total;
  bool has_packed = false;
  for (size_t s = session.layout.has_tokens ? 1 : 0; s < session.layout.sections.size(); ++s) {
    const Section& section = session.layout.sections[s];
    // llama.cpp's checkpoints repeat the layers of its window.
    if (is_llama_format(session.info.format) && s > 2) break;
    const std::vector<double> bytes = plane_bytes(
        archive, session.spans[s],
        splits ? sample_sizes(reader, session, s) : std::vector<double>(section.planes.size(), 1));
    auto layer = static_cast<uint32_t>(layers.size()) - 1;
    for (size_t p = 0; p < bytes.size(); ++p) {
      const Plane& plane = section.planes[p];
      has_packed = has_packed || plane.role == PlaneRole::kOther;
      layer = plane.heads != 0 ? plane.layer : layer + (plane.role == PlaneRole::kKey ? 1 : 0);
      for (Tally* const tally : {&layers[layer][plane.role == PlaneRole::kKey ? 0 : 1], &total})
        *tally = {.bytes = tally->bytes + bytes[p],
                  .values = tally->values + double{1} * section.rows * plane.shape.width()};
    }
  }
  // Packed codes do not say how many values they are.
  LayerCosts costs{.info = session.info, .bits = has_packed ? 0 : total.bits()};
  for (const auto& [index, tallies] : layers) {
    if (splits) costs.layers[index] = {tallies[0].bits(), tallies[1].bits()};
  }
  return costs;
}

}  // namespace

std::vector<LayerCosts> measure_layer_costs(Archive& archive, Runtime& runtime,
                                            const Footprint& footprint, size_t most) {
  std::map<std::tuple<uint64_t, Codec, std::string>, const SessionInfo*> longest;
  for (const Footprint::Holder& holder : footprint.sessions) {
    const SessionInfo*& kept =
        longest[{holder.info.identity.key(), holder.info.codec, holder.info.format}];
    if (kept == nullptr || holder.info.source_bytes > kept->source_bytes) kept = &holder.info;
  }
  std::vector<LayerCosts> all;
  for (const auto& entry : longest) {
    if (all.size() == most) break;
    survives_damage([&] {
      LayerCosts costs = measure(archive, runtime,
                                 archive.read_session(archive.require_session(entry.second->name)));
      if (costs.bits != 0) all.push_back(std::move(costs));
    });
  }
  return all;
}

}  // namespace kvtrie
