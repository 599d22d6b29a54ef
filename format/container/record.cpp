#include "format/container/record.h"

#include <algorithm>
#include <array>

#include "format/container/header.h"
#include "format/records/limits.h"

namespace kvtrie {
namespace {

// The header's own checksum is seeded with its offset, so a record that has moved, or that lies in
// an archive stored inside this one, is no record.
std::optional<RecordHeader> parse_header(ByteView bytes, uint64_t offset, uint64_t end) {
  ByteReader in(bytes, "a record");
  RecordHeader header{};
  header.kind = static_cast<RecordKind>(in.u8());
  if (header.kind < RecordKind::kBlock || header.kind > RecordKind::kNote) return std::nullopt;
  header.payload_bytes = in.u32();
  header.offset = offset;
  if (header.payload_bytes > kMaxPayloadBytes || header.end() > end) return std::nullopt;
  header.key = read_digest(in);
  header.checksum = in.u64();
  if (!checksum_matches(bytes.first(kRecordHeaderBytes - 4), offset, in.u32(), 0xffffffff)) {
    return std::nullopt;
  }
  return header;
}

// Returns the offset of the next sound header, or `end`.
uint64_t find_header(const Source& file, uint64_t offset, uint64_t end) {
  Bytes window(size_t{1} << 16);
  while ((offset = std::min(file.skip_hole(offset), end)) + kRecordHeaderBytes <= end) {
    const ByteSpan bytes = ByteSpan(window).first(std::min<uint64_t>(window.size(), end - offset));
    file.read(offset, bytes);
    for (size_t i = 0; i + kRecordHeaderBytes <= bytes.size(); ++i, ++offset) {
      if (bytes[i] != 0 && parse_header(bytes.subspan(i), offset, end)) return offset;
    }
  }
  return end;
}

}  // namespace

void write_record(Sink& file, uint64_t offset, RecordKind kind, Digest key, ByteView payload) {
  constexpr size_t kOneWriteBytes = 1 << 14;
  Bytes bytes;
  ByteWriter out(bytes);
  out.u8(static_cast<uint8_t>(kind));
  out.u32(static_cast<uint32_t>(payload.size()));
  write_digest(key, out);
  out.u64(checksum_of(payload));
  out.u32(static_cast<uint32_t>(checksum_of(bytes, offset)));
  if (payload.size() <= kOneWriteBytes) out.bytes(payload);
  file.write(offset, bytes);
  if (payload.size() > kOneWriteBytes) file.write(offset + kRecordHeaderBytes, payload);
}

std::optional<RecordHeader> read_record_header(const Source& file, uint64_t offset, uint64_t end) {
  if (offset < kFirstRecordOffset || offset > end || end - offset < kRecordHeaderBytes)
    return std::nullopt;
  std::array<uint8_t, kRecordHeaderBytes> bytes{};
  file.read(offset, bytes);
  return parse_header(bytes, offset, end);
}

ByteView read_payload(const Source& file, const RecordHeader& header, Scratch<uint8_t>& scratch) {
  const ByteSpan payload = scratch.take(header.payload_bytes);
  file.read(header.offset + kRecordHeaderBytes, payload);
  if (!checksum_matches(payload, 0, header.checksum)) {
    fail(ErrorKind::kCorrupt, "the record at byte {} fails its checksum", header.offset);
  }
  return payload;
}

uint64_t scan_records(const Source& file, uint64_t end,
                      const std::function<void(const RecordHeader&)>& visit) {
  uint64_t skipped = 0;
  for (uint64_t offset = kFirstRecordOffset; offset < end;) {
    if (const std::optional<RecordHeader> header = read_record_header(file, offset, end)) {
      visit(*header);
      offset = header->end();
    } else {
      const uint64_t next = find_header(file, offset + 1, end);
      skipped += next - offset;
      offset = next;
    }
  }
  return skipped;
}

}  // namespace kvtrie
