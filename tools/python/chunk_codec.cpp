#include "format/session/session_writer.h"
#include "tools/api/virtual_files.h"
#include "tools/python/bindings.h"

namespace kvtrie {
namespace {

// The name of an element type, and so many planes of so many rows of so many bytes.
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

// A chunk is stored as an archive of one session, which so has its checksums and its promises.
// Bytes may follow it. One thread at a time may use this.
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

  void decode(const std::string& name, const Vector<uint8_t>& coded, const Vector<uint8_t>& chunk) {
    const PoolStopper stopper(runtime_.pool);
    Archive archive(std::make_unique<BufferFile>(span_of(coded), coded.size()));
    const std::optional<SessionEntry> entry = archive.find_session(name);
    const Session session = entry ? archive.read_session(*entry) : Session();
    if (!entry || session.info.source_bytes != chunk.size())
      fail(ErrorKind::kCorrupt, "a chunk is damaged, or is not the one that was asked for");
    MemorySink sink(span_of(chunk));
    SessionReader(archive, runtime_).unpack(session, sink);
  }

 private:
  int level_;
  Runtime runtime_;
};

}  // namespace

void bind_chunk_codec(nb::module_& module) {
  nb::class_<ChunkCodec>(module, "ChunkCodec")
      .def(nb::init<int, size_t>())
      .def("encode", &ChunkCodec::encode, Unlocked())
      .def("decode", &ChunkCodec::decode, Unlocked());
}

}  // namespace kvtrie
