// Archives whose checksums are all valid, and whose contents are hostile.

#include <algorithm>

#include "codec/entropy/packed_bytes.h"
#include "format/trie/prefix_trie.h"
#include "tests/support/checks.h"
#include "tests/support/slots.h"
#include "tests/support/test_archive.h"
#include "tools/cli/cli.h"

namespace kvtrie::test {
namespace {

Session sound_session(TestArchive& archive) {
  archive.pack("a", Slot{.tokens = random_tokens(20, 1), .state_values = 16}.bytes());
  Archive reading(TestArchive::kPath, archive.files);
  return reading.read_session(reading.require_session("a"));
}

TEST_CASE("a session with impossible sizes or shapes is refused") {
  TestArchive archive;
  const Session sound = sound_session(archive);
  const std::vector<std::function<void(Session&)>> changes{
      [](Session& s) { s.info.source_bytes -= 1; },
      [](Session& s) { s.info.tokens = 21; },
      [](Session& s) { s.layout.sections[1].rows = UINT32_MAX; },
      [](Session& s) { s.layout.sections[1].planes[0].shape.row_bytes = UINT32_MAX - 1; },
      [](Session& s) { s.layout.sections[1].planes[0].shape.row_bytes = 0; },
      [](Session& s) { s.layout.sections[1].planes[0].shape.row_bytes = 127; },
      [](Session& s) { s.layout.sections[1].planes[0].offset = uint64_t{1} << 60; },
      [](Session& s) {
        s.layout.sections[1].planes[0].offset = s.layout.sections[1].planes[1].offset;
      },
      [](Session& s) { s.layout.sections[1].planes.clear(); },
      [](Session& s) { s.layout.sections[1].order = {{0, 0, 10}, {10, 5, 10}}; },
      [](Session& s) { s.layout.sections.resize(kMaxSections + 1); },
      [](Session& s) { s.layout.tables[0].words = 0; },
      [](Session& s) { s.layout.tables[0].records = UINT32_MAX; },
      [](Session& s) { s.layout.arrays[0].size_bytes = uint64_t{1} << 60; },
      [](Session& s) { s.spans[1][0].rows = 0; },
      [](Session& s) { s.spans[1][0].end.rows = 513; },
      [](Session& s) { s.chunks[0][0].size_bytes = 0; },
  };
  REQUIRE((decode_session(encode_session(sound)) == sound));
  for (size_t i = 0; i < changes.size(); ++i) {
    INFO("change " << i);
    Session session = sound;
    changes[i](session);
    const Bytes payload = encode_session(session);
    CHECK(error_of([&] { decode_session(payload); }) == ErrorKind::kCorrupt);
  }
}

TEST_CASE("a session that points at the wrong rows fails its digest") {
  TestArchive archive;
  Session session = sound_session(archive);
  std::swap(session.chunks[0], session.chunks[1]);
  archive.change([&](ArchiveWriter& writer, SessionWriter&) { writer.put_session(session); });
  CHECK(error_of([&] { archive.unpack("a"); }) == ErrorKind::kCorrupt);
  CHECK(archive.damaged().contains("a"));
}

TEST_CASE("an endless run of zeros is refused before it is unpacked") {
  Bytes packed;
  ByteWriter out(packed);
  write_packed(Bytes(kMaxSessionBodyBytes + 1), out);
  REQUIRE(packed.size() < 4096);
  ByteReader in(packed, "a body");
  Scratch<uint8_t> scratch;
  CHECK(error_of([&] { read_packed(in, kMaxSessionBodyBytes, scratch); }) == ErrorKind::kCorrupt);
}

TEST_CASE("a chain deeper than the limit is refused, and a cycle cannot be written") {
  TestArchive archive;
  archive.change([&](ArchiveWriter& writer, SessionWriter&) {
    TriePlace tip;
    for (size_t depth = 0; depth <= kMaxSegmentsInSection; ++depth)
      tip = {writer.put_segment({.parent = tip, .rows = 1}), 1};
    CHECK(pieces_of(writer, std::array{Span{tip, kMaxSegmentsInSection}}).size() ==
          kMaxSegmentsInSection);
    CHECK(error_of([&] { pieces_of(writer, std::array{Span{tip, 1000000}}); }) ==
          ErrorKind::kUnsupported);
  });
  // A segment that is its own parent, under a key that it does not hash to.
  TestArchive cyclic;
  const Digest id = sound_session(cyclic).spans[0][0].end.segment;
  Bytes bytes = cyclic.bytes();
  MemorySink sink(bytes);
  for (const RecordHeader& record : cyclic.records()) {
    if (record.key == id)
      write_record(sink, record.offset, RecordKind::kSegment, id,
                   encode_segment({.parent = {id, 1}, .rows = 20}));
  }
  cyclic.files.put(TestArchive::kPath, bytes);
  CHECK(error_of([&] { Archive(TestArchive::kPath, cyclic.files).read_segment(id); }) ==
        ErrorKind::kCorrupt);
}

TEST_CASE("the limit on a session's size can be raised") {
  TestArchive archive;
  const Session session = sound_session(archive);
  Archive reading(TestArchive::kPath, archive.files);
  reading.set_session_limit(session.info.source_bytes - 1);
  CHECK(error_of([&] { reading.read_session(reading.require_session("a")); }) ==
        ErrorKind::kUnsupported);
  reading.set_session_limit(session.info.source_bytes);
  CHECK((reading.read_session(reading.require_session("a")) == session));
}

TEST_CASE("a later version or an unknown feature is refused, and the archive is not touched") {
  for (const size_t field : {8U, 12U}) {
    TestArchive archive;
    sound_session(archive);
    Bytes bytes = archive.bytes();
    bytes[field + 3] += 0x80;
    store(checksum_of(ByteView(bytes).first(56)), &bytes[56]);
    archive.files.put(TestArchive::kPath, bytes);
    CHECK(error_of([&] { archive.unpack("a"); }) == ErrorKind::kUnsupported);
    CHECK(error_of([&] { archive.pack("b", random_bytes(9, 1)); }) == ErrorKind::kUnsupported);
    CHECK((archive.bytes() == bytes));
  }
}

TEST_CASE("a stored name that leads out of the folder is not unpacked") {
  using namespace std::string_literals;
  for (const std::string& name : {"../x"s, "/memory/x"s, "a/../../x"s, "."s, "a\0b"s}) {
    TestArchive archive;
    // The writer refuses a NUL, so that name is put into the finished records.
    std::string stored = name;
    std::ranges::replace(stored, '\0', '?');
    archive.pack(stored, random_bytes(9, 1));
    Bytes bytes = archive.bytes();
    MemorySink sink(bytes);
    for (const RecordHeader& record : archive.records()) {
      if (record.kind == RecordKind::kIndex) bytes[record.end() - 1] ^= 1;
      if (record.kind != RecordKind::kSession) continue;
      Bytes payload(&bytes[record.offset + kRecordHeaderBytes], &bytes[record.end()]);
      std::ranges::copy(name, payload.begin() + 1);
      write_record(sink, record.offset, record.kind, session_key(name), payload);
    }
    archive.files.put(TestArchive::kPath, bytes);
    std::string errors;
    CHECK(run_cli({"unpack", TestArchive::kPath, "-o", "/memory/out", "--force"},
                  {.files = archive.files,
                   .out = [](std::string_view) {},
                   .err = [&](std::string_view text) { errors += text; }}) == 4);
    CHECK(errors.find("leads elsewhere") != std::string::npos);
    CHECK(archive.files.names().size() == 1);
  }
}

}  // namespace
}  // namespace kvtrie::test
