#include "tools/engine/fidelity.h"

#include <random>

#include "format/records/row_io.h"
#include "format/session/session_writer.h"
#include "tools/formats/cache_format.h"

namespace kvtrie {

void restore_for_measuring(Conversation& conversation, Archive& archive, Runtime& runtime,
                           const StoredState& stored, uint32_t count, size_t continuation) {
  SessionReader reader(archive, runtime);
  conversation.start(static_cast<uint32_t>(count + continuation), &stored);
  conversation.restore(reader, stored, count, StateUse::kTrial);
}

// The first byte of a value, or of a quantised group's scale, has its last bit.
Bytes with_last_bits_flipped(const Source& file) {
  Bytes changed(file.size());
  file.read(0, changed);
  MemorySink sink(changed);
  std::mt19937_64 random(changed.size());
  Bytes rows;
  for (const Section& section : import_file(file).layout.sections) {
    if (!can_be_lossy(section)) continue;
    for (const Plane& plane : section.planes) {
      rows.resize(size_t{section.rows} * plane.shape.row_bytes);
      gather_rows(file, section, plane, 0, rows);
      const size_t unit = traits(plane.shape.type).unit_bytes;
      uint64_t bits = 0;
      // The lossy codec keeps the sinks exact.
      for (size_t i = size_t{kSinkRows} * plane.shape.row_bytes / unit; i * unit < rows.size();
           ++i) {
        bits = i % 64 == 0 ? random() : bits >> 1;
        rows[i * unit] ^= bits & 1;
      }
      scatter_rows(sink, section, plane, 0, rows);
    }
  }
  return changed;
}

Session pack_scratch(ArchiveWriter& scratch, Runtime& runtime, const Source& file,
                     const std::string& name, Rotation rotation, const CodingOptions& options) {
  Import import = import_file(file);
  import.info.name = name;
  if (import.info.identity.rotation == Rotation::kUnknown) import.info.identity.rotation = rotation;
  scratch.transact([&] {
    SessionWriter writer(scratch, runtime, options);
    import.pack(file, writer, true);
  });
  return scratch.read_session(scratch.require_session(name));
}

StoredState pack_for_measuring(ArchiveWriter& scratch, Runtime& runtime, const Source& file,
                               const std::string& name, Rotation rotation,
                               const CodingOptions& options) {
  SessionReader reader(scratch, runtime);
  return StoredState::read(reader, pack_scratch(scratch, runtime, file, name, rotation, options));
}

}  // namespace kvtrie
