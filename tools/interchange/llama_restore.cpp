#include "tools/interchange/llama_restore.h"

#include <algorithm>
#include <map>

namespace kvtrie {
namespace {

// A stored file without its rows and states, which read as 0xff, a byte that is valid in no field.
class SkeletonFile final : public Source, private Sink {
 public:
  SkeletonFile(SessionReader& reader, const Session& session)
      : reader_(reader), size_bytes_(session.info.source_bytes) {
    reader.read_skeleton(session, *this);
    // Gaps too long for the skeleton are arrays of bytes, and may hold fields among their data.
    for (size_t a = 0; a < session.layout.arrays.size(); ++a) {
      if (session.layout.arrays[a].type != ElementType::kBytes) continue;
      uint64_t offset = session.layout.arrays[a].offset;
      for (const Chunk& chunk : session.chunks[a])
        parts_[std::exchange(offset, offset + chunk.size_bytes)].unread = chunk;
    }
  }

  uint64_t size() const override { return size_bytes_; }

  void read(uint64_t offset, ByteSpan bytes) const override {
    std::ranges::fill(bytes, 0xff);
    auto at = parts_.upper_bound(offset);
    if (at != parts_.begin()) --at;
    for (; at != parts_.end() && at->first < offset + bytes.size(); ++at) {
      auto& [start, part] = *at;
      const uint64_t begin = std::max(offset, start);
      const uint64_t end =
          std::min(offset + bytes.size(), start + part.bytes.size() + part.unread.size_bytes);
      if (begin >= end) continue;
      if (part.unread.size_bytes != 0) part = {.bytes = decode(part.unread)};
      std::copy_n(&part.bytes[begin - start], end - begin, &bytes[begin - offset]);
    }
  }

  // An importer takes any such error for a wrong variant, so it is thrown again here.
  void rethrow_damage() const {
    if (damage_) std::rethrow_exception(damage_);
  }

 private:
  struct Part {
    Bytes bytes;
    Chunk unread;
  };

  void write(uint64_t offset, ByteView bytes) override {
    parts_[offset].bytes.assign(bytes.begin(), bytes.end());
  }

  Bytes decode(const Chunk& chunk) const try {
    Bytes bytes(chunk.size_bytes);
    MemorySink sink(bytes);
    reader_.read_array({.layout = opaque_layout(chunk.size_bytes), .chunks = {{chunk}}}, 0, 0,
                       sink);
    return bytes;
  } catch (const Error&) {
    damage_ = std::current_exception();
    throw;
  }

  SessionReader& reader_;
  uint64_t size_bytes_;
  mutable std::map<uint64_t, Part> parts_;
  mutable std::exception_ptr damage_;
};

[[noreturn]] void refuse(ErrorKind kind, const Session& session, std::string_view why) {
  fail(kind, "'{}' cannot be resumed: {}", session.info.name, why);
}

// One past the last position, if no position is held twice.
uint32_t end_position(const Session& session, const LlamaSection& section) {
  if (section.groups.empty() || section.groups.front().cells == 0) return 0;
  const std::vector<PositionRun>& runs = section.groups.front().runs;
  if (section.groups.size() > 1 || runs.front().sequence != runs.back().sequence) {
    refuse(ErrorKind::kUnsupported, session, "it holds several sequences");
  }
  uint32_t next = runs.front().first_position;
  for (const PositionRun& run : runs) {
    if (run.first_position < next)
      refuse(ErrorKind::kUnsupported, session, "its cells repeat a position");
    next = run.first_position + run.count;
  }
  return next;
}

// The first position from which none is missing, and its row.
std::pair<uint32_t, uint32_t> unbroken_start(const CellGroup& group) {
  uint32_t position = group.runs.back().first_position + group.runs.back().count;
  uint32_t row = group.cells;
  for (auto run = group.runs.rbegin();
       run != group.runs.rend() && run->first_position + run->count == position; ++run) {
    position -= run->count;
    row -= run->count;
  }
  return {position, row};
}

std::string describe(const std::vector<TensorRecord>& records) {
  if (records.empty()) return "none";
  return fmt::format("{} of {} {} values", records.size(),
                     values_in(records[0].type, records[0].row_bytes),
                     traits(records[0].type).name);
}

void check_tensors(const Session& session, std::string_view what,
                   const std::vector<TensorRecord>& stored,
                   const std::vector<TensorRecord>& wanted) {
  const auto width = [](const TensorRecord& record) {
    return values_in(record.type, record.row_bytes);
  };
  const std::string difference = fmt::format("its {} tensors are {}, and the engine's are {}", what,
                                             describe(stored), describe(wanted));
  if (!std::ranges::equal(stored, wanted, {}, width, width)) {
    refuse(ErrorKind::kModelMismatch, session, difference + "; it was made by another model");
  }
  if (!std::ranges::equal(stored, wanted, {}, &TensorRecord::type, &TensorRecord::type)) {
    refuse(ErrorKind::kModelMismatch, session,
           difference + "; leave out --cache-type-k and --cache-type-v");
  }
}

void check_group(const Session& session, bool recurrent, const CellGroup& stored,
                 const CellGroup& wanted) {
  check_tensors(session, recurrent ? "state" : "K", stored.keys, wanted.keys);
  if (!stored.values.empty() && wanted.values.empty()) {
    refuse(ErrorKind::kUnsupported, session,
           "it is an MLA cache from before llama.cpp build 7832, whose channels may be in another "
           "order");
  }
  if (stored.values.empty() && !wanted.values.empty()) {
    refuse(ErrorKind::kCorrupt, session, "it has no V, so it is truncated or from another model");
  }
  check_tensors(session, "V", stored.values, wanted.values);
  if (stored.rotation && wanted.rotation && stored.rotation != wanted.rotation) {
    refuse(ErrorKind::kModelMismatch, session,
           "the engine rotates K and V differently; see --rotation");
  }
}

// Lays out the new state. Its fields go into `fields_`, and its data is decoded into place later.
class StateWriter {
 public:
  StateWriter(const StoredState& stored, uint32_t tokens) : stored_(stored), tokens_(tokens) {}

  void add_prefix(ByteView prefix) { out_.bytes(prefix); }

  void add_attention(const CellGroup& from, const LlamaSection& like, uint32_t most_cells) {
    const CellGroup& model = like.groups.front();
    CellGroup to = model;
    to.runs = from.runs;
    to.cells = from.cells;
    uint32_t first_row = 0;
    // A whole section keeps its order of cells, which decides the order of the engine's sums.
    if (tokens_ != stored_.cached_tokens || from.cells > most_cells) {
      const auto [position, row] = unbroken_start(from);
      to.cells = std::min(tokens_ - position, most_cells);
      to.runs = {{.first_position = tokens_ - to.cells, .count = to.cells}};
      first_row = row + (tokens_ - to.cells - position);
    }
    if (like.streams != 0) out_.u32(like.streams);
    add_cells(to, like.extra_words);
    out_.u32(to.values_transposed ? 1 : 0);
    out_.u32(to.layers);
    if (to.rotation) out_.bytes(bytes_of(*to.rotation));
    for (TensorRecord& record : to.keys) add_tensor(record, to.cells, false);
    for (TensorRecord& record : to.values) add_tensor(record, to.cells, to.values_transposed);
    for (uint32_t stream = 1; stream < like.streams; ++stream) out_.u32(0);
    if (const Section source = section_of(from); !source.planes.empty()) {
      rows_.push_back({.section = index_in(stored_.session.layout.sections,
                                           [&](const Section& section) {
                                             return section.planes == source.planes &&
                                                    section.rows == source.rows;
                                           }),
                       .first_row = first_row,
                       .target = section_of(to)});
    }
  }

  void add_recurrent(const CellGroup& from, const CellGroup& model) {
    for (const uint32_t field : {1U, tokens_ - 1, 0U, 0U, model.layers}) out_.u32(field);
    for (TensorRecord record : from.keys) {
      const Array source{
          .offset = record.offset, .size_bytes = record.row_bytes, .type = record.type};
      add_tensor(record, 1, false);
      if (record.row_bytes == 0) continue;
      arrays_.emplace_back(index_in(stored_.session.layout.arrays,
                                    [&](const Array& array) { return array == source; }),
                           record.offset);
    }
  }

  ByteView finish(SessionReader& reader, Scratch<uint8_t>& buffer) {
    end_fields(0);
    const ByteSpan state = buffer.take(size_bytes_);
    MemorySink sink(state);
    for (const auto& [offset, bytes] : written_) sink.write(offset, bytes);
    for (const Rows& rows : rows_)
      reader.read_rows(stored_.session, rows.section, rows.first_row, rows.target, sink);
    for (const auto& [array, offset] : arrays_)
      reader.read_array(stored_.session, array, offset, sink);
    return state;
  }

 private:
  struct Rows {
    size_t section;
    uint32_t first_row;
    Section target;
  };

  template <class List, class Test>
  size_t index_in(const List& list, const Test& test) const {
    const auto found = std::ranges::find_if(list, test);
    if (found == list.end())
      refuse(ErrorKind::kUnsupported, stored_.session,
             "it was packed with another layout; unpack it and pack it again");
    return static_cast<size_t>(found - list.begin());
  }

  void end_fields(uint64_t data_bytes) {
    written_.emplace_back(size_bytes_, fields_);
    size_bytes_ += fields_.size() + data_bytes;
    fields_.clear();
  }

  void add_cells(const CellGroup& group, uint32_t extra_words) {
    out_.u32(group.cells);
    std::vector<PositionRun> runs = group.runs;
    std::ranges::sort(runs, {}, &PositionRun::first_cell);
    for (const PositionRun& run : runs) {
      for (uint32_t position = run.first_position; position < run.first_position + run.count;
           ++position) {
        // For text, x and y both equal the position.
        const std::array<uint32_t, 5> words{position, 1, position, position,
                                            static_cast<uint32_t>(stored_.tokens[position])};
        out_.bytes(bytes_of(std::span(words).first(2 + extra_words)));
        out_.u32(0);
      }
    }
  }

  void add_tensor(TensorRecord& record, uint32_t cells, bool transposed) {
    if (record.typed) out_.u32(static_cast<uint32_t>(ggml_type_of(record.type)));
    if (transposed) {
      out_.u32(traits(record.type).unit_bytes);
      out_.u32(static_cast<uint32_t>(values_in(record.type, record.row_bytes)));
    } else {
      out_.u64(record.row_bytes);
    }
    record.offset = size_bytes_ + fields_.size();
    end_fields(cells * record.row_bytes);
  }

  const StoredState& stored_;
  uint32_t tokens_;
  Bytes fields_;
  ByteWriter out_{fields_};
  uint64_t size_bytes_ = 0;
  std::vector<std::pair<uint64_t, Bytes>> written_;
  std::vector<Rows> rows_;
  std::vector<std::pair<size_t, uint64_t>> arrays_;
};

}  // namespace

std::optional<LlamaState> read_stored_layout(SessionReader& reader, const Session& session) {
  if (!session.info.tokens || session.info.is_tokens_only()) return std::nullopt;
  const SkeletonFile file(reader, session);
  LlamaReading reading = read_llama_state(file);
  file.rethrow_damage();
  return std::move(reading.state);
}

StoredState StoredState::read(SessionReader& reader, Session session) {
  if (session.info.cut_short)
    refuse(ErrorKind::kCorrupt, session,
           "the file was truncated when it was packed; save it again");
  std::optional<LlamaState> state;
  std::vector<Token> tokens = naming_damage(fmt::format("'{}'", session.info.name), [&] {
    state = read_stored_layout(reader, session);
    return reader.read_tokens(session);
  });
  if (session.info.is_tokens_only())
    return {.session = std::move(session), .tokens = std::move(tokens)};
  if (!state)
    refuse(ErrorKind::kUnsupported, session, "it is not a llama.cpp cache that kvtrie knows");
  if (state->media != 0 || std::ranges::any_of(tokens, [](Token token) { return token < 0; })) {
    refuse(ErrorKind::kUnsupported, session,
           "it holds images or sound; unpack it for llama-server");
  }
  const uint32_t cached = end_position(session, state->body.front());
  for (const LlamaSection& section : state->body) {
    if (end_position(session, section) != cached || cached > tokens.size()) {
      refuse(ErrorKind::kCorrupt, session, "its cells do not agree with its tokens");
    }
  }
  return {.session = std::move(session),
          .state = std::move(*state),
          .tokens = std::move(tokens),
          .cached_tokens = cached};
}

Recipe StoredState::recipe() const {
  // llama.cpp gives all layers the same types. With no V, V follows K.
  const CellGroup* const group = state.first_attention();
  if (group == nullptr) return session.recipe;
  return {.keys = group->keys[0].type,
          .values = (group->values.empty() ? group->keys : group->values)[0].type,
          .transposed = group->values_transposed};
}

uint32_t StoredState::restorable(uint32_t wanted, uint32_t window) const {
  const uint32_t count = std::min(wanted, cached_tokens);
  if (count == 0) return 0;
  // The token at position `count` attends to the window - 1 positions before it.
  const uint32_t first_needed = window != 0 && count >= window ? count - window + 1 : 0;
  for (const LlamaSection& section : state.body) {
    const uint32_t first = unbroken_start(section.groups.front()).first;
    const bool is_whole_window = count == cached_tokens && window != 0;
    const bool reaches = section.recurrent
                             ? count == cached_tokens
                             : is_whole_window || (first <= first_needed && first < count);
    if (!reaches) return 0;
  }
  return count;
}

ByteView write_engine_state(SessionReader& reader, const StoredState& stored, uint32_t tokens,
                            const EngineDialect& engine, Scratch<uint8_t>& buffer) {
  const LlamaBody& body = stored.state.body;
  if (!std::ranges::equal(body, engine.body, {}, &LlamaSection::recurrent,
                          &LlamaSection::recurrent)) {
    refuse(ErrorKind::kModelMismatch, stored.session,
           fmt::format("its {} section(s) are not the {} that this model has; it is from another "
                       "model, or truncated",
                       body.size(), engine.body.size()));
  }
  size_t window_section = body.size();
  for (size_t s = 1; s < body.size() && engine.window != 0; ++s) {
    if (!body[s].recurrent) window_section = s;
  }
  StateWriter writer(stored, tokens);
  writer.add_prefix(engine.prefix);
  for (size_t s = 0; s < body.size(); ++s) {
    if (engine.body[s].groups.size() != 1)
      refuse(ErrorKind::kUnsupported, stored.session, "the engine's layout is unknown");
    const CellGroup& group = body[s].groups.front();
    check_group(stored.session, body[s].recurrent, group, engine.body[s].groups.front());
    if (body[s].recurrent) {
      writer.add_recurrent(group, engine.body[s].groups.front());
    } else {
      writer.add_attention(group, engine.body[s],
                           s == window_section ? engine.window_cells : UINT32_MAX);
    }
  }
  return naming_damage(fmt::format("'{}'", stored.session.info.name),
                       [&] { return writer.finish(reader, buffer); });
}

}  // namespace kvtrie
