#include "tests/support/test_archive.h"

#include "format/compact/rewrite.h"
#include "format/session/verify.h"
#include "tests/support/models.h"
#include "tools/formats/cache_format.h"
#include "tools/library/background_copy.h"

namespace kvtrie::test {

Runtime TestArchive::make_runtime() const {
  return Runtime(threads, *kernels,
                 {.identity = {.weights = {.low = model}},
                  .open = [seed = model] { return made_up_weights(small_shape(), seed); }});
}

void TestArchive::change(const std::function<void(ArchiveWriter&, SessionWriter&)>& change) {
  Runtime runtime = make_runtime();
  const std::unique_ptr<ArchiveWriter> archive = ArchiveWriter::open(kPath, {}, files);
  archive->transact([&] {
    SessionWriter writer(*archive, runtime, options);
    change(*archive, writer);
  });
}

uint64_t TestArchive::pack(const std::string& name, ByteView file, PackResult* result) {
  const uint64_t before = files.status(kPath) ? bytes().size() : kFirstRecordOffset;
  const MemorySource source(file);
  Import import = import_file(source);
  import.info.name = name;
  import.info.identity.weights.low = model;
  change([&](ArchiveWriter&, SessionWriter& writer) {
    PackResult packed = import.pack(source, writer, true);
    if (result != nullptr) *result = std::move(packed);
  });
  return bytes().size() - before;
}

void TestArchive::remove(const std::string& name) {
  change([&](ArchiveWriter&, SessionWriter& writer) { writer.remove(name); });
}

void TestArchive::compact(const CodingOptions* recoding) {
  Runtime runtime = make_runtime();
  Archive from(kPath, files);
  const std::unique_ptr<ArchiveWriter> to = ArchiveWriter::draft(kPath, files);
  const Recoding all{.options = recoding != nullptr ? *recoding : CodingOptions()};
  rewrite(from, from.sessions(), *to, runtime, recoding != nullptr ? &all : nullptr);
  to->publish(true);
}

void TestArchive::free_in_place() {
  Runtime runtime = make_runtime();
  Repository(kPath, runtime, {.files = &files}).compact({.in_place = true});
}

void TestArchive::copy_live_records() {
  Runtime runtime = make_runtime();
  Repository repository(kPath, runtime, {.files = &files});
  BackgroundCopy copy(repository);
  while (!copy.advance(UINT64_MAX, [] { return true; })) {
  }
}

Bytes TestArchive::unpack(const std::string& name) {
  Runtime runtime = make_runtime();
  Archive archive(kPath, files);
  const Session session = archive.read_session(archive.require_session(name));
  Bytes file(session.info.source_bytes);
  MemorySink sink(file);
  SessionReader(archive, runtime).unpack(session, sink);
  return file;
}

std::optional<Bytes> TestArchive::try_unpack(const std::string& name) try {
  return unpack(name);
} catch (const Error& error) {
  if (error.kind() != ErrorKind::kCorrupt && error.kind() != ErrorKind::kInvalidArgument) throw;
  return std::nullopt;
}

std::set<std::string> TestArchive::damaged() {
  Runtime runtime = make_runtime();
  Archive archive(kPath, files);
  archive.check_index();
  std::set<std::string> names;
  for (const DamagedSession& session :
       find_damaged(archive, runtime, archive.sessions(), VerifyDepth::kContent))
    names.insert(session.name);
  return names;
}

std::vector<RecordHeader> TestArchive::records() {
  std::vector<RecordHeader> headers;
  scan_records(MemorySource(bytes()), bytes().size(),
               [&](const RecordHeader& header) { headers.push_back(header); });
  return headers;
}

void TestArchive::flip_bit(uint64_t offset, int bit) {
  Bytes changed = bytes();
  changed.at(offset) ^= static_cast<uint8_t>(1 << bit);
  files.put(kPath, std::move(changed));
}

}  // namespace kvtrie::test
