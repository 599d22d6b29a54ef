#pragma once

#include <functional>
#include <optional>

#include "format/hash/digest.h"
#include "format/os/file.h"

namespace kvtrie {

// These are the kinds of the spec's "Records". Their values are stored, and must not change.
enum class RecordKind : uint8_t {
  kBlock = 1,
  kSegment,
  kSession,
  kRemoval,
  kUse,
  kIndex,
  kCommit,
  kProfile,
  kFree,
  kNote
};

constexpr uint64_t kRecordHeaderBytes = 33;

struct RecordHeader {
  RecordKind kind = RecordKind::kBlock;
  uint32_t payload_bytes = 0;
  Digest key;
  uint64_t checksum = 0;  // of the payload
  uint64_t offset = 0;    // of the header

  uint64_t end() const { return offset + kRecordHeaderBytes + payload_bytes; }
};

void write_record(Sink& file, uint64_t offset, RecordKind kind, Digest key, ByteView payload);

// Returns the header at `offset`, or nothing unless it is sound and its record stops at or before
// `end`.
std::optional<RecordHeader> read_record_header(const Source& file, uint64_t offset, uint64_t end);

// Returns the record's payload, and throws if that fails its checksum.
ByteView read_payload(const Source& file, const RecordHeader& header, Scratch<uint8_t>& scratch);

// Visits, in order, every record before `end` whose header is sound, and steps over whatever lies
// between them. Returns the number of bytes stepped over.
uint64_t scan_records(const Source& file, uint64_t end,
                      const std::function<void(const RecordHeader&)>& visit);

}  // namespace kvtrie
