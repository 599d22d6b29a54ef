// Writes archives whose checksums are valid and whose one session, "bomb", is past a limit, into
// the folder given. `./run bench-scale` measures what refusing them costs.

#include "codec/entropy/packed_bytes.h"
#include "format/container/header.h"
#include "format/container/index.h"
#include "format/container/record.h"
#include "format/records/limits.h"
#include "format/records/session.h"

namespace kvtrie {
namespace {

// ArchiveWriter would refuse these records.
class RawArchive {
 public:
  explicit RawArchive(const std::filesystem::path& path) : file_(local_file_system().create(path)) {
    write_empty_header(*file_);
  }

  void add(RecordKind kind, IndexTable table, Digest key, ByteView payload,
           std::string_view name = {}) {
    Bytes value;
    ByteWriter out(value);
    out.varint(commit_.end);
    out.bytes(bytes_of(name));
    index_.put({table, key}, std::string(text_of(value)));
    append(kind, key, payload);
  }

  void finish(ByteView session) {
    add(RecordKind::kSession, IndexTable::kSessions, session_key("bomb"), session, "bomb");
    commit_.sessions = 1;
    commit_.index_root = index_.flush([&](const IndexNode& node) {
      const uint64_t offset = commit_.end + kRecordHeaderBytes;
      Bytes bytes;
      write_index_node(node, offset, bytes);
      append(RecordKind::kIndex, {}, bytes);
      return offset;
    });
    for (const size_t slot : {0U, 1U}) write_slot(*file_, slot, commit_);
    file_->publish(true);
  }

 private:
  void append(RecordKind kind, Digest key, ByteView payload) {
    write_record(*file_, commit_.end, kind, key, payload);
    commit_.end += kRecordHeaderBytes + payload.size();
  }

  std::unique_ptr<File> file_;
  Index index_;
  Commit commit_;
};

Session session_of(uint32_t rows, TriePlace end) {
  Session session{.info = {.name = "bomb", .source_bytes = uint64_t{4} * rows},
                  .spans = {{{.end = end, .rows = rows}}}};
  session.layout.sections = {token_section(0, rows)};
  return session;
}

void write_bombs(const std::filesystem::path& folder) {
  constexpr uint32_t kDepth = 1000000;
  RawArchive chain(folder / "a chain a million deep");
  TriePlace tip;
  for (uint32_t i = 0; i < kDepth; ++i) {
    const Bytes payload = encode_segment({.parent = tip, .rows = 1, .bands = {{.planes = 1}}});
    tip = {.segment = digest_of(payload), .rows = 1};
    chain.add(RecordKind::kSegment, IndexTable::kSegments, tip.segment, payload);
  }
  chain.finish(encode_session(session_of(kDepth, tip)));

  Session session = session_of(1, tip);
  session.layout.sections[0].planes[0].offset = uint64_t{1} << 60;
  RawArchive(folder / "an offset of 2^60").finish(encode_session(session));

  session = session_of(1, tip);
  session.layout.sections[0].rows = session.layout.sections[0].planes[0].shape.row_bytes =
      UINT32_MAX;
  RawArchive(folder / "a shape that overflows").finish(encode_session(session));

  session = session_of(1, tip);
  session.info.source_bytes = kMaxSourceBytes;
  RawArchive(folder / "a session of 64 TiB").finish(encode_session(session));

  // An empty layout packs into the last five bytes, which make way for the zeros.
  Bytes payload = encode_session({.info = {.name = "bomb"}});
  payload.resize(payload.size() - 5);
  ByteWriter out(payload);
  write_packed(Bytes(size_t{1} << 30), out);
  RawArchive(folder / "a body of 1 GiB of zeros").finish(payload);
}

}  // namespace
}  // namespace kvtrie

int main(int argc, char** argv) try {
  if (argc != 2) return 2;
  kvtrie::write_bombs(argv[1]);
  return 0;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
