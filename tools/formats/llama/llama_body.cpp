#include "tools/formats/llama/llama_body.h"

#include <algorithm>
#include <set>

#include "format/records/limits.h"

namespace kvtrie {
namespace {

// These bounds are generous. Their purpose is to stop a wrong variant early.
constexpr uint32_t kMostSequences = 4096;
constexpr uint32_t kMostLayers = kMaxSectionPlanes / 2;
constexpr uint64_t kLargestStateBytes = uint64_t{1} << 32;
constexpr size_t kMostSections = 6;
constexpr int kMostAttempts = 256;
constexpr uint32_t kSmallestRotation = 64;

void expect(bool holds, std::string_view otherwise) { SourceCursor::expect(holds, otherwise); }

struct CellFormat {
  uint32_t extra_words;
  uint32_t least_ids;
  uint32_t most_ids;
};

void read_cells(SourceCursor& in, CellFormat format, CellGroup& group) {
  expect(group.cells <= kMaxRows, "it has too many cells");
  group.cells_offset = in.offset();
  for (uint32_t cell = 0; cell < group.cells; ++cell) {
    const uint32_t position = in.u32();
    const uint32_t ids = in.u32();
    expect(position <= INT32_MAX && ids >= format.least_ids && ids <= format.most_ids,
           "a cell is malformed");
    in.skip(format.extra_words, 4);
    int32_t sequence = 0;
    for (uint32_t i = 0; i < ids; ++i) {
      const uint32_t id = in.u32();
      expect(id < kMostSequences, "a cell is malformed");
      if (i == 0) sequence = static_cast<int32_t>(id);
    }
    const uint32_t words = 2 + format.extra_words + ids;
    group.cell_words = cell == 0 || group.cell_words == words ? words : 0;
    if (group.runs.empty() || group.runs.back().sequence != sequence ||
        group.runs.back().first_position + group.runs.back().count != position) {
      expect(group.runs.size() < kMaxCellRuns, "its cells are in too many pieces");
      group.runs.push_back({.sequence = sequence, .first_position = position, .first_cell = cell});
    }
    ++group.runs.back().count;
  }
  std::ranges::stable_sort(group.runs, {}, [](const PositionRun& run) {
    return std::pair(run.sequence, run.first_position);
  });
}

TensorRecord read_tensor(SourceCursor& in, uint32_t cells, bool transposed) {
  const int32_t id = in.i32();
  const std::optional<ElementType> type = element_type_of_ggml(id);
  if (!type) fail(ErrorKind::kCorrupt, "it has the unknown element type {}", id);
  TensorRecord record{.type = *type};
  const uint32_t unit = traits(*type).unit_bytes;
  if (transposed) {
    expect(in.u32() == unit && !is_quantised(*type), "a transposed tensor is malformed");
    record.row_bytes = uint64_t{in.u32()} * unit;
  } else {
    record.row_bytes = in.u64();
  }
  expect(record.row_bytes % unit == 0 && record.row_bytes <= kLargestStateBytes,
         "a row has an impossible size");
  record.offset = in.offset();
  in.skip(cells, record.row_bytes);
  return record;
}

class BodyReader {
 public:
  BodyReader(SourceCursor& in, BodyDialect dialect) : in_(in), dialect_(dialect) {}

  BodyReading read() {
    const uint64_t start = best_.end = in_.offset();
    // Builds before 5913 wrote no stream count.
    for (const bool counted : {true, false}) {
      counts_streams_ = counted;
      dead_ends_.clear();
      if ((counted || dialect_.version == 2) && search(start)) break;
    }
    in_.seek(best_.end);
    return std::move(best_);
  }

 private:
  template <class Parse>
  bool attempt(const Parse& parse) {
    if (attempts_++ >= kMostAttempts) return false;
    try {
      parse();
      return true;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kCorrupt) throw;
      if (in_.offset() >= furthest_) best_.problem = error.what();
      furthest_ = std::max(furthest_, in_.offset());
      return false;
    }
  }

  CellGroup read_stream(uint32_t cells, uint32_t extra_words, bool has_values) {
    CellGroup group;
    group.cells = cells;
    read_cells(in_,
               {.extra_words = extra_words,
                .least_ids = counts_streams_ ? 1U : 0U,
                .most_ids = dialect_.whole_context ? kMostSequences : 1},
               group);
    const uint32_t transposed = in_.u32();
    group.layers = in_.u32();
    expect(transposed <= 1 && group.layers <= kMostLayers, "a section's header is malformed");
    group.values_transposed = transposed == 1;
    if (dialect_.version >= 4) group.rotation = {in_.u32(), in_.u32()};
    for (uint32_t i = 0; i < group.layers; ++i)
      group.keys.push_back(read_tensor(in_, cells, false));
    for (uint32_t i = 0; i < group.layers && has_values; ++i) {
      group.values.push_back(read_tensor(in_, cells, group.values_transposed));
    }
    return group;
  }

  LlamaSection read_attention(uint32_t extra_words, bool has_values) {
    LlamaSection section;
    section.extra_words = extra_words;
    if (counts_streams_) {
      section.streams = in_.u32();
      expect(section.streams >= 1 && section.streams <= kMaxSections,
             "its stream count is impossible");
    }
    for (uint32_t stream = 0; stream < std::max(section.streams, 1U); ++stream) {
      const uint32_t cells = in_.u32();
      if (cells != 0 || !counts_streams_)
        section.groups.push_back(read_stream(cells, extra_words, has_values));
    }
    section.end = in_.offset();
    return section;
  }

  // The number of records is not stored, so this reads as many as there can be, and `ends` gets
  // each count and offset at which the section may stop.
  void read_recurrent(CellGroup& group, std::vector<std::pair<size_t, uint64_t>>& ends) {
    group.cells = in_.u32();
    expect(group.cells <= (dialect_.whole_context ? kMostSequences : 1),
           "a section's header is malformed");
    read_cells(in_,
               {.extra_words = 0,
                .least_ids = dialect_.whole_context ? 1U : 0U,
                .most_ids = dialect_.whole_context ? kMostSequences : 0},
               group);
    // Each sequence has one cell, which tells this from an early attention section.
    expect(group.runs.size() == group.cells, "a section's header is malformed");
    const uint32_t transposed = in_.u32();
    group.layers = in_.u32();
    expect(transposed == 0 && group.layers >= 1 && group.layers <= kMostLayers,
           "a section's header is malformed");
    for (uint32_t typed = 0; typed < 2 * group.layers;) {
      if (typed != 0 && typed % 2 == 0 && stops_at(in_.offset())) return;
      const uint64_t start = in_.offset();
      const std::optional<ElementType> type = element_type_of_ggml(in_.i32());
      in_.seek(start);
      if (type && !is_quantised(*type)) {
        group.keys.push_back(read_tensor(in_, group.cells, false));
        if (++typed % 2 == 0) ends.emplace_back(group.keys.size(), in_.offset());
        continue;
      }
      expect(dialect_.version >= 3 && !group.keys.empty() && group.keys.back().typed,
             "a recurrent record is malformed");
      TensorRecord record{.row_bytes = in_.u64(), .offset = in_.offset(), .typed = false};
      expect(record.row_bytes % 4 == 0 && record.row_bytes <= kLargestStateBytes,
             "a recurrent record is malformed");
      in_.skip(group.cells, record.row_bytes);
      group.keys.push_back(record);
    }
  }

  bool stops_at(uint64_t offset) {
    in_.seek(offset);
    if (in_.remaining() < 4) return in_.remaining() == 0;
    const uint32_t word = in_.u32();
    in_.seek(offset);
    return word == kCheckpointTrailer || word == kDraftTrailer;
  }

  // NOLINTBEGIN(misc-no-recursion): no deeper than kMostSections
  bool continue_with(LlamaSection section) {
    const uint64_t end = section.end;
    body_.push_back(std::move(section));
    best_.is_whole = stops_at(end);
    if (best_.is_whole || end > best_.end) {
      best_.body = body_;
      best_.end = end;
    }
    if (best_.is_whole || search(end)) return true;
    body_.pop_back();
    return false;
  }

  bool search(uint64_t start) {
    if (body_.size() == kMostSections || !dead_ends_.insert(start).second) return false;
    for (const uint32_t extra_words : {0U, dialect_.version >= 3 ? 3U : 2U}) {
      for (const bool has_values : {true, false}) {
        LlamaSection section;
        in_.seek(start);
        if (attempt([&] { section = read_attention(extra_words, has_values); }) &&
            continue_with(std::move(section))) {
          return true;
        }
      }
    }
    CellGroup group;
    std::vector<std::pair<size_t, uint64_t>> ends;
    in_.seek(start);
    attempt([&] { read_recurrent(group, ends); });
    // Only what follows the section can pass for more records, and not for many.
    for (int tried = 0; !ends.empty() && tried < 3; ++tried, ends.pop_back()) {
      group.keys.resize(ends.back().first);
      if (continue_with({.recurrent = true, .groups = {group}, .end = ends.back().second}))
        return true;
    }
    return false;
  }
  // NOLINTEND(misc-no-recursion)

  SourceCursor& in_;
  BodyDialect dialect_;
  bool counts_streams_ = true;
  LlamaBody body_;
  BodyReading best_;
  std::set<uint64_t> dead_ends_;
  uint64_t furthest_ = 0;
  int attempts_ = 0;
};

}  // namespace

RotationSizes usual_rotation(const CellGroup& group, uint32_t kv_heads) {
  const auto largest = [&](const std::vector<TensorRecord>& records) -> uint32_t {
    if (records.empty() || !is_quantised(records[0].type)) return 0;
    const auto head =
        static_cast<uint32_t>(values_in(records[0].type, records[0].row_bytes) / kv_heads);
    return head % kSmallestRotation == 0 ? head & -head : 0;
  };
  return {largest(group.keys), std::min(largest(group.values), kSmallestRotation)};
}

BodyReading read_llama_body(SourceCursor& in, BodyDialect dialect) {
  return BodyReader(in, dialect).read();
}

}  // namespace kvtrie
