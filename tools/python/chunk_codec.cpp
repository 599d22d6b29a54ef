// This binds the two forms of a chunk of LMCache's. With no profile it is an archive of one
// session, and with one it is a profiled chunk.

#include "format/session/session_writer.h"
#include "tools/api/virtual_files.h"
#include "tools/formats/lmcache/profiled_chunk.h"
#include "tools/python/bindings.h"

namespace kvtrie {
namespace {

// A group has the name of its element type, and its numbers of planes, rows and bytes in a row.
using Group = std::tuple<std::string, uint32_t, uint32_t, uint32_t>;

ElementType type_named(std::string_view name) {
  for (const ElementType type : {ElementType::kF32, ElementType::kF16, ElementType::kBf16}) {
    if (traits(type).name == name) return type;
  }
  return ElementType::kBytes;
}

CacheLayout layout_of(const std::vector<Group>& groups, uint64_t size_bytes) {
  CacheLayout layout{.size_bytes = size_bytes};
  uint64_t offset = 0;
  for (const auto& [type, planes, rows, row_bytes] : groups) {
    Section& section =
        layout.sections.emplace_back(Section{.rows = rows, .order = cells_in_order(rows)});
    for (uint32_t p = 0; p < std::min<size_t>(planes, kMaxSectionPlanes + 1);
         ++p, offset += uint64_t{rows} * row_bytes)
      section.planes.push_back(
          {.shape = {.type = type_named(type), .row_bytes = row_bytes}, .offset = offset});
  }
  return survives_damage([&] { gaps_of(layout); }) ? layout : opaque_layout(size_bytes);
}

// The group's planes must be the keys and then the values.
ChunkLayout chunk_layout_of(const Group& group) {
  const auto& [type, planes, rows, row_bytes] = group;
  return {.plane = {.type = type_named(type), .row_bytes = row_bytes},
          .layers = planes / 2,
          .rows = rows};
}

// Returns the id of the profile that a chunk needs and the divergence that it aimed at, or nothing
// if it is an archive.
std::optional<std::pair<std::string, float>> chunk_needs(const std::string& name,
                                                         const Vector<uint8_t>& coded) {
  if (!is_profiled_chunk(span_of(coded))) return std::nullopt;
  const ChunkHeader header = read_chunk_header(name, span_of(coded));
  return std::pair(to_hex(header.profile), header.kl);
}

// Bytes may follow a coded chunk of either form. One thread at a time may use this.
class ChunkCodec {
 public:
  ChunkCodec(int level, size_t threads) : level_(level), runtime_(threads) {}

  uint64_t encode(const std::string& name, const std::vector<Group>& groups,
                  const Vector<const uint8_t>& chunk, const Vector<uint8_t>& coded) {
    const PoolStopper stopper(runtime_.pool);
    const auto archive = ArchiveWriter::draft(std::make_unique<BufferFile>(span_of(coded), 0));
    archive->transact([&] {
      SessionWriter(*archive, runtime_, {.level = level_})
          .pack(MemorySource(span_of(chunk)), layout_of(groups, chunk.size()),
                {.name = name, .format = "opaque"}, false);
    });
    return archive->size_bytes();
  }

  // The chunk may have any of the names.
  void decode(const std::vector<std::string>& names, const Vector<uint8_t>& coded,
              const Vector<uint8_t>& chunk) {
    const PoolStopper stopper(runtime_.pool);
    Archive archive(std::make_unique<BufferFile>(span_of(coded), coded.size()));
    std::optional<SessionEntry> entry;
    for (const std::string& name : names) {
      if (!entry) entry = archive.find_session(name);
    }
    const Session session = entry ? archive.read_session(*entry) : Session();
    if (!entry || session.info.source_bytes != chunk.size())
      fail(ErrorKind::kCorrupt, "a chunk is damaged, or is not the one that was asked for");
    MemorySink sink(span_of(chunk));
    SessionReader(archive, runtime_).unpack(session, sink);
  }

  // Returns nothing if the profile does not fit the chunk, or the result does not fit `coded`.
  std::optional<size_t> encode_profiled(const std::string& name, const ChunkProfile& profile,
                                        int level, float kl, const Group& group,
                                        const Vector<const uint8_t>& chunk,
                                        const Vector<uint8_t>& coded) {
    const std::optional<Bytes> result = profiled_.encode(
        name, profile, chunk_layout_of(group), span_of(chunk), {.level = level, .kl = kl});
    if (!result || result->size() > coded.size()) return std::nullopt;
    std::ranges::copy(*result, coded.data());
    return result->size();
  }

  void decode_profiled(const std::string& name, const ChunkProfile& profile, const Group& group,
                       const Vector<uint8_t>& coded, const Vector<uint8_t>& chunk) {
    profiled_.decode(read_chunk_header(name, span_of(coded)), profile, chunk_layout_of(group),
                     span_of(chunk));
  }

 private:
  int level_;
  Runtime runtime_;
  ProfiledChunkCoder profiled_;
};

}  // namespace

void bind_chunk_codec(nb::module_& module) {
  // LMCache still holds its serdes when the interpreter ends, which nanobind would report as a
  // leak.
  nb::set_leak_warnings(false);
  nb::class_<ChunkCodec>(module, "ChunkCodec")
      .def(nb::init<int, size_t>())
      .def("encode", &ChunkCodec::encode, Unlocked())
      .def("decode", &ChunkCodec::decode, Unlocked())
      .def("encode_profiled", &ChunkCodec::encode_profiled, Unlocked())
      .def("decode_profiled", &ChunkCodec::decode_profiled, Unlocked());
  nb::class_<ChunkProfile>(module, "ChunkProfile")
      .def(
          "__init__",
          [](ChunkProfile* self, const std::filesystem::path& path) {
            new (self)
                ChunkProfile(ProfileFile::read(*local_file_system().open(path, Access::kRead)));
          },
          Unlocked())
      .def_prop_ro("id", [](const ChunkProfile& self) { return to_hex(self.id()); })
      .def("prepare", &ChunkProfile::prepare, Unlocked());
  module.def("chunk_needs", chunk_needs, Unlocked());
  nb::dict qualities;
  for (const Quality& quality : kQualities) qualities[text(std::string(quality.name))] = quality.kl;
  module.attr("kl_of_qualities") = qualities;
}

}  // namespace kvtrie
