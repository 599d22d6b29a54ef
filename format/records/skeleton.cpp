#include "format/records/skeleton.h"

#include <algorithm>
#include <array>

#include "format/records/content_hash.h"
#include "format/records/limits.h"

namespace kvtrie {
namespace {

constexpr uint32_t kBatchRecords = 4096;
// SkeletonHasher keeps no more than this, which is the cells of a million tokens.
constexpr uint64_t kMostKeptBytes = uint64_t{32} << 20;
using Record = std::array<uint32_t, kMaxTableWords>;

// Exclusive-ors the record's token word with the token at its position, which is its own inverse.
void mask_token(const Table& table, std::span<const Token> tokens, Record& record) {
  if (table.token_word != 0 && record[0] < tokens.size()) {
    record[table.token_word] ^= static_cast<uint32_t>(tokens[record[0]]);
  }
}

// Calls visit(offset, bytes) for each batch of the table's records, and sums their terms.
template <class Visit>
Digest for_each_batch(const Table& table, const Visit& visit) {
  const size_t record_bytes = size_t{4} * table.words;
  Digest digest;
  Bytes bytes;
  for (uint32_t first = 0; first < table.records; first += kBatchRecords) {
    const uint64_t offset = table.offset + first * record_bytes;
    bytes.resize(std::min(kBatchRecords, table.records - first) * record_bytes);
    visit(offset, ByteSpan(bytes), record_bytes);
    digest += bytes_term(offset, bytes);
  }
  return digest;
}

Digest pack_table(const Source& file, const Table& table, std::span<const Token> tokens,
                  ByteWriter& out) {
  Record last{};
  Record step{};
  uint32_t length = 0;
  const auto end_run = [&] {
    if (length == 0) return;
    out.varint(length);
    for (uint32_t w = 0; w < table.words; ++w) out.signed_varint(static_cast<int32_t>(step[w]));
    length = 0;
  };
  const Digest digest = for_each_batch(table, [&](uint64_t offset, ByteSpan bytes, size_t size) {
    if (out.size() > kMaxSessionBodyBytes) return;  // the session will be refused
    file.read(offset, bytes);
    for (; !bytes.empty(); bytes = bytes.subspan(size)) {
      Record record{};
      std::memcpy(record.data(), bytes.data(), size);
      mask_token(table, tokens, record);
      Record change{};
      for (uint32_t w = 0; w < table.words; ++w) change[w] = record[w] - last[w];
      if (change != step) end_run();
      step = change;
      last = record;
      ++length;
    }
  });
  end_run();
  return digest;
}

Digest unpack_table(ByteReader& in, const Table& table, std::span<const Token> tokens, Sink& file) {
  Record last{};
  Record step{};
  uint32_t length = 0;
  const Digest digest = for_each_batch(table, [&](uint64_t offset, ByteSpan bytes, size_t size) {
    for (size_t at = 0; at < bytes.size(); at += size, --length) {
      if (length == 0) {
        length = in.bounded(table.records, "length of a run");
        if (length == 0) in.corrupt("a run is empty");
        for (uint32_t w = 0; w < table.words; ++w)
          step[w] = static_cast<uint32_t>(in.signed_varint());
      }
      for (uint32_t w = 0; w < table.words; ++w) last[w] += step[w];
      Record record = last;
      mask_token(table, tokens, record);
      std::memcpy(&bytes[at], record.data(), size);
    }
    file.write(offset, bytes);
  });
  if (length != 0) in.corrupt("a run is longer than its table");
  return digest;
}

}  // namespace

Digest pack_skeleton(const Source& file, const CacheLayout& layout, std::span<const Token> tokens,
                     Bytes& skeleton) {
  Digest digest;
  for (const Extent gap : gaps_of(layout)) {
    skeleton.resize(skeleton.size() + gap.size_bytes);
    const ByteSpan bytes = ByteSpan(skeleton).last(gap.size_bytes);
    file.read(gap.offset, bytes);
    digest += bytes_term(gap.offset, bytes);
  }
  ByteWriter out(skeleton);
  for (const Table& table : layout.tables) digest += pack_table(file, table, tokens, out);
  return digest;
}

Digest unpack_skeleton(ByteView skeleton, const CacheLayout& layout, std::span<const Token> tokens,
                       Sink& file) {
  ByteReader in(skeleton, "a skeleton");
  Digest digest;
  for (const Extent gap : gaps_of(layout)) {
    const ByteView bytes = in.bytes(gap.size_bytes);
    file.write(gap.offset, bytes);
    digest += bytes_term(gap.offset, bytes);
  }
  for (const Table& table : layout.tables) digest += unpack_table(in, table, tokens, file);
  in.finish();
  return digest;
}

void SkeletonHasher::expand(ByteReader& in, const Table& table, std::span<const Token> tokens,
                            size_t unchanged_tokens, Expansion& last) {
  std::vector<uint32_t> runs;
  for (uint32_t records = 0; records < table.records;) {
    const uint32_t length = runs.emplace_back(in.bounded(table.records, "length of a run"));
    if (length == 0) in.corrupt("a run is empty");
    if (length > table.records - records) in.corrupt("a run is longer than its table");
    for (uint32_t w = 0; w < table.words; ++w)
      runs.push_back(static_cast<uint32_t>(in.signed_varint()));
    records += length;
  }
  const size_t stride = size_t{1} + table.words;
  size_t kept = 0;
  if (table.words == last.table.words && table.token_word == last.table.token_word) {
    for (size_t r = 0; r < std::min(runs.size(), last.runs.size()); r += stride) {
      if (!std::equal(&runs[r] + 1, &runs[r] + stride, &last.runs[r] + 1)) break;
      kept += std::min(runs[r], last.runs[r]);
      if (runs[r] != last.runs[r]) break;
    }
  }
  if (table.token_word != 0) kept = std::min({kept, unchanged_tokens, size_t{last.in_order}});
  const size_t record_bytes = size_t{4} * table.words;
  last.records.resize(table.records * record_bytes);
  last.in_order = std::min(last.in_order, static_cast<uint32_t>(kept));
  Record unmasked{};
  for (size_t r = 0, first = 0; r < runs.size(); first += runs[r], r += stride) {
    const auto skipped = static_cast<uint32_t>(std::clamp(kept, first, first + runs[r]) - first);
    for (uint32_t w = 0; w < table.words; ++w) unmasked[w] += skipped * runs[r + 1 + w];
    for (size_t at = first + skipped; at < first + runs[r]; ++at) {
      for (uint32_t w = 0; w < table.words; ++w) unmasked[w] += runs[r + 1 + w];
      if (last.in_order == at && unmasked[0] == at) ++last.in_order;
      Record record = unmasked;
      mask_token(table, tokens, record);
      std::memcpy(&last.records[at * record_bytes], record.data(), record_bytes);
    }
  }
  last.table = table;
  last.runs = std::move(runs);
}

Digest SkeletonHasher::digest_of(ByteView skeleton, const CacheLayout& layout,
                                 std::span<const Token> tokens, size_t unchanged_tokens) {
  // If this call throws, nothing is kept that the next could take for the last call's.
  std::vector<Expansion> tables = std::exchange(tables_, {});
  uint64_t table_bytes = 0;
  for (const Table& table : layout.tables) table_bytes += uint64_t{4} * table.words * table.records;
  if (table_bytes > kMostKeptBytes) {
    NullSink nowhere;
    return unpack_skeleton(skeleton, layout, tokens, nowhere);
  }
  ByteReader in(skeleton, "a skeleton");
  Digest digest;
  for (const Extent gap : gaps_of(layout))
    digest += bytes_term(gap.offset, in.bytes(gap.size_bytes));
  tables.resize(layout.tables.size());
  for (size_t t = 0; t < tables.size(); ++t) {
    const Table& table = layout.tables[t];
    expand(in, table, tokens, unchanged_tokens, tables[t]);
    const ByteView records = tables[t].records;
    const size_t batch_bytes = size_t{4} * table.words * kBatchRecords;
    for (size_t at = 0; at < records.size(); at += batch_bytes)
      digest += bytes_term(table.offset + at,
                           records.subspan(at, std::min(batch_bytes, records.size() - at)));
  }
  in.finish();
  tables_ = std::move(tables);
  return digest;
}

}  // namespace kvtrie
