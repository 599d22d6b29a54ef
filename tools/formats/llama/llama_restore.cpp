#include "tools/formats/llama/llama_restore.h"

#include <algorithm>

#include "format/session/session_part.h"
#include "tools/formats/parsing/spliced_source.h"

namespace kvtrie {
namespace {

std::string describe(const std::vector<TensorRecord>& records) {
  if (records.empty()) return "none";
  return fmt::format("{} of {} {} values", records.size(),
                     values_in(records[0].type, records[0].row_bytes),
                     traits(records[0].type).name);
}

void check_tensors(const StoredState& owner, std::string_view what,
                   const std::vector<TensorRecord>& stored,
                   const std::vector<TensorRecord>& wanted) {
  const auto width = [](const TensorRecord& record) {
    return values_in(record.type, record.row_bytes);
  };
  const std::string difference = fmt::format("its {} tensors are {}, and the engine's are {}", what,
                                             describe(stored), describe(wanted));
  if (!std::ranges::equal(stored, wanted, {}, width, width)) {
    owner.refuse(ErrorKind::kModelMismatch, difference + "; it was made by another model");
  }
  if (!std::ranges::equal(stored, wanted, {}, &TensorRecord::type, &TensorRecord::type)) {
    owner.refuse(ErrorKind::kModelMismatch, difference, Remedy::kGiveItsCacheTypes);
  }
}

void check_group(const StoredState& owner, bool recurrent, const CellGroup& stored,
                 const CellGroup& wanted) {
  check_tensors(owner, recurrent ? "state" : "K", stored.keys, wanted.keys);
  if (!stored.values.empty() && wanted.values.empty()) {
    owner.refuse(
        ErrorKind::kUnsupported,
        "it is an MLA cache from before llama.cpp build 7832, whose channels may be in another "
        "order");
  }
  if (stored.values.empty() && !wanted.values.empty()) {
    owner.refuse(ErrorKind::kCorrupt, "it has no V, so it is truncated or from another model");
  }
  check_tensors(owner, "V", stored.values, wanted.values);
  if (stored.rotation && wanted.rotation && stored.rotation != wanted.rotation) {
    owner.refuse(ErrorKind::kModelMismatch, "the engine rotates K and V differently",
                 Remedy::kGiveRotation);
  }
}

// Lays out the new state. Its fields go into `fields_`, and its data is decoded into place later.
class StateWriter {
 public:
  StateWriter(const StoredState& stored, const EngineDialect& engine)
      : stored_(stored), engine_(engine) {
    check_convertible(stored, engine.body);
  }

  ByteWriter& fields() { return out_; }

  // Adds the sections from `first` on, as they were after `tokens` tokens.
  void add_sections(uint32_t tokens, size_t first = 0) {
    const std::vector<const CellGroup*> groups = stored_.groups_for(tokens);
    size_t window_section = groups.size();
    for (size_t s = 1; s < groups.size() && engine_.window != 0; ++s) {
      if (!engine_.body[s].recurrent) window_section = s;
    }
    for (size_t s = first; s < groups.size(); ++s) {
      if (engine_.body[s].recurrent) {
        add_recurrent(tokens, *groups[s], engine_.body[s].groups.front());
      } else {
        add_attention(tokens, *groups[s], engine_.body[s],
                      s == window_section ? engine_.window_cells : UINT32_MAX);
      }
    }
  }

  // Adds a checkpoint, leaving out the states of a draft model, which the server does without.
  void add_checkpoint(const Checkpoint& checkpoint) {
    const LlamaBody& part = stored_.state.trailer_bodies[checkpoint.body];
    uint32_t first_position = 0;
    for (const LlamaSection& section : part)
      first_position = std::max(first_position, section.groups.front().runs.front().first_position);
    add_checkpoint(checkpoint.tokens, first_position, part.size());
  }

  // The checkpoint holds this many of the last sections.
  void add_checkpoint(uint32_t tokens, uint32_t first_position, size_t sections) {
    out_.u64(tokens);
    out_.u32(stored_.place_of(first_position)[0]);
    out_.u32(stored_.place_of(tokens - 1)[0]);
    add_blob([&] { add_sections(tokens, engine_.body.size() - sections); });
    out_.u64(0);
    out_.u64(0);
  }

  // Adds the draft model's state, if the session has one that fits `like`. The server does without
  // it otherwise, and its drafts are then accepted less often.
  void add_draft(uint32_t tokens, const LlamaBody& like) {
    const std::vector<const CellGroup*> groups = stored_.draft_groups_for(tokens);
    if (groups.empty() || groups.size() != like.size()) return;
    const LlamaBody& body = stored_.state.trailer_bodies[*stored_.state.draft_body];
    try {
      for (size_t s = 0; s < like.size(); ++s) {
        if (like[s].groups.size() != 1 || like[s].recurrent != body[s].recurrent) return;
        check_group(stored_, like[s].recurrent, *groups[s], like[s].groups.front());
      }
    } catch (const Error&) {
      return;
    }
    out_.u32(kDraftTrailer);
    out_.u32(1);
    add_blob([&] {
      for (size_t s = 0; s < like.size(); ++s) {
        like[s].recurrent ? add_recurrent(tokens, *groups[s], like[s].groups.front())
                          : add_attention(tokens, *groups[s], like[s], UINT32_MAX);
      }
    });
    out_.u64(0);
  }

  void finish(SessionReader& reader, const OpenSink& open) {
    end_fields(0);
    Sink& sink = open(size_bytes_);
    for (const auto& [offset, bytes] : written_) sink.write(offset, bytes);
    naming_damage(fmt::format("'{}'", stored_.session.info.name), [&] {
      for (const Rows& rows : rows_)
        reader.read_rows(stored_.session, rows.section, rows.first_row, rows.target, sink);
      for (const auto& [array, offset] : arrays_)
        reader.read_array(stored_.session, array, offset, sink);
    });
  }

  // In place of `finish`, this describes the file by the stored rows and chunks.
  Session as_session(Archive& archive, SessionReader& reader) {
    end_fields(0);
    SplicedSource file;
    for (const auto& [offset, bytes] : written_) {
      file.pad_to(offset);
      file.append(bytes);
    }
    const std::optional<LlamaState> state = read_llama_state(file).state;
    SessionPart part{.file = file,
                     .layout = state ? layout_of(*state, file.size()) : CacheLayout()};
    if (state && state->media != 0 && stored_.session.layout.has_detached_tokens())
      part.layout.sections.front() = token_section(file.size(), state->tokens);
    const auto offset_of = [](const std::pair<size_t, uint64_t>& array) { return array.second; };
    const auto planes_of = [](const Rows& rows) { return rows.target.planes; };
    if (!state || !std::ranges::equal(part.layout.arrays, arrays_, {}, &Array::offset, offset_of) ||
        !std::ranges::equal(std::span(part.layout.sections).subspan(1), rows_, {}, &Section::planes,
                            planes_of))
      stored_.refuse(ErrorKind::kUnsupported, "its layout cannot be cut short");
    for (const Rows& rows : rows_)
      part.sections.push_back({.section = rows.section, .first_row = rows.first_row});
    for (const auto& [array, offset] : arrays_) part.arrays.push_back(array);
    return part_of(archive, reader, stored_.session, part);
  }

 private:
  struct Rows {
    size_t section;
    uint32_t first_row;
    Section target;
  };

  // Adds a state as a blob of a trailer, which begins with its size.
  void add_blob(const std::function<void()>& add_body) {
    out_.u64(0);
    end_fields(0);
    const size_t header = written_.size() - 1;
    const uint64_t start = size_bytes_;
    out_.u32(kLlamaBlobMagic);
    out_.u32(0);
    add_body();
    const uint64_t size = size_bytes_ + fields_.size() - start;
    std::ranges::copy(bytes_of(std::span(&size, 1)), written_[header].second.end() - sizeof(size));
  }

  void add_attention(uint32_t tokens, const CellGroup& from, const LlamaSection& like,
                     uint32_t most_cells) {
    const CellGroup& model = like.groups.front();
    CellGroup to = model;
    to.runs = from.runs;
    to.cells = from.cells;
    uint32_t first_row = 0;
    // A whole section keeps its order of cells, which decides the order of the engine's sums.
    if (tokens != from.runs.back().first_position + from.runs.back().count ||
        from.cells > most_cells) {
      const auto [position, row] = unbroken_start(from);
      to.cells = std::min(tokens - position, most_cells);
      to.runs = {{.first_position = tokens - to.cells, .count = to.cells}};
      first_row = row + (tokens - to.cells - position);
    }
    if (like.streams != 0) out_.u32(like.streams);
    add_cells(to, like.extra_words);
    out_.u32(to.values_transposed ? 1 : 0);
    out_.u32(to.layers);
    if (to.rotation) out_.bytes(bytes_of(*to.rotation));
    for (TensorRecord& record : to.keys) add_tensor(record, to.cells, false);
    for (TensorRecord& record : to.values) add_tensor(record, to.cells, to.values_transposed);
    for (uint32_t stream = 1; stream < like.streams; ++stream) out_.u32(0);
    if (Section target = section_of(to); !target.planes.empty())
      rows_.push_back({.section = stored_.section_index(from),
                       .first_row = first_row,
                       .target = std::move(target)});
  }

  void add_recurrent(uint32_t tokens, const CellGroup& from, const CellGroup& model) {
    for (const uint32_t field : {1U, stored_.place_of(tokens - 1)[0], 0U, 0U, model.layers})
      out_.u32(field);
    for (const TensorRecord& source : from.keys) {
      TensorRecord record = source;
      add_tensor(record, 1, false);
      if (record.row_bytes != 0) arrays_.emplace_back(stored_.array_index(source), record.offset);
    }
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
        const SlotMedia::Place place = stored_.place_of(position);
        const std::array<uint32_t, 5> words{place[0], 1, place[1], place[2], place[3]};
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
  const EngineDialect& engine_;
  Bytes fields_;
  ByteWriter out_{fields_};
  uint64_t size_bytes_ = 0;
  std::vector<std::pair<uint64_t, Bytes>> written_;
  std::vector<Rows> rows_;
  std::vector<std::pair<size_t, uint64_t>> arrays_;
};

void lay_out_slot(const StoredState& stored, uint32_t tokens, const SlotDialect& dialect,
                  StateWriter& writer) {
  ByteWriter& out = writer.fields();
  if (stored.media && dialect.packed_tokens) {
    out.bytes(bytes_of(std::array{kLlamaSequenceMagic, dialect.version}));
    stored.media->write_list(tokens, out);
  } else {
    write_slot_header(out, dialect.version, dialect.packed_tokens,
                      std::span(stored.tokens).first(tokens));
  }
  writer.add_sections(tokens);
  std::vector<Checkpoint> checkpoints = stored.state.readable_checkpoints;
  std::erase_if(checkpoints, [&](const Checkpoint& other) { return other.tokens >= tokens; });
  if (dialect.ends_with_checkpoint) {
    out.bytes(bytes_of(std::array{kCheckpointTrailer, 1U, 1U}));
    writer.add_checkpoint(tokens, 0, 1);
  } else if (dialect.with_checkpoints && !checkpoints.empty()) {
    out.bytes(
        bytes_of(std::array{kCheckpointTrailer, 1U, static_cast<uint32_t>(checkpoints.size())}));
    for (const Checkpoint& checkpoint : checkpoints) writer.add_checkpoint(checkpoint);
  }
  writer.add_draft(tokens, dialect.draft);
}

}  // namespace

SlotDialect SlotDialect::of(const LlamaState& sample) {
  return {.version = sample.sequence_version(),
          .packed_tokens = sample.packed_tokens,
          .engine = {.body = sample.body},
          .draft = sample.draft_body ? sample.trailer_bodies[*sample.draft_body] : LlamaBody()};
}

bool SlotDialect::describes(const LlamaState& state) const {
  const auto alike = [](const LlamaSection& a, const LlamaSection& b) {
    return a.streams == b.streams && a.extra_words == b.extra_words &&
           std::ranges::equal(a.groups, b.groups, {}, &CellGroup::values_transposed,
                              &CellGroup::values_transposed);
  };
  return !state.whole_context && state.version == version && state.packed_tokens == packed_tokens &&
         std::ranges::equal(state.body, engine.body, alike);
}

void check_convertible(const StoredState& stored, const LlamaBody& engine) {
  const LlamaBody& body = stored.state.body;
  if (stored.cached_tokens == 0) stored.refuse(ErrorKind::kUnsupported, "it is empty");
  if (!std::ranges::equal(body, engine, {}, &LlamaSection::recurrent, &LlamaSection::recurrent)) {
    stored.refuse(ErrorKind::kModelMismatch,
                  fmt::format("its {} section(s) are not the {} that this model has; it is from "
                              "another model, or truncated",
                              body.size(), engine.size()));
  }
  for (size_t s = 0; s < body.size(); ++s) {
    if (engine[s].groups.size() != 1)
      stored.refuse(ErrorKind::kUnsupported, "the engine's layout is unknown");
    check_group(stored, body[s].recurrent, body[s].groups.front(), engine[s].groups.front());
  }
}

ByteView write_engine_state(SessionReader& reader, const StoredState& stored, uint32_t tokens,
                            const EngineDialect& engine, Scratch<uint8_t>& buffer) {
  StateWriter writer(stored, engine);
  writer.fields().bytes(engine.prefix);
  writer.add_sections(tokens);
  ByteSpan state;
  std::optional<MemorySink> sink;
  writer.finish(reader, [&](uint64_t size) -> Sink& {
    state = buffer.take(size);
    return sink.emplace(state);
  });
  return state;
}

void write_slot_header(ByteWriter& out, uint32_t version, bool packed_tokens,
                       std::span<const Token> tokens) {
  const auto count = static_cast<uint32_t>(tokens.size());
  out.u32(kLlamaSequenceMagic);
  out.u32(version);
  if (packed_tokens) out.bytes(bytes_of(std::array{count + 4, UINT32_MAX, 1U}));
  out.u32(count);
  out.bytes(bytes_of(tokens));
  if (packed_tokens) out.u32(0);  // media
}

void write_slot_file(SessionReader& reader, const StoredState& stored, uint32_t tokens,
                     const SlotDialect& dialect, const OpenSink& open) {
  StateWriter writer(stored, dialect.engine);
  lay_out_slot(stored, tokens, dialect, writer);
  writer.finish(reader, open);
}

Session cut_session(Archive& archive, SessionReader& reader, const StoredState& stored,
                    uint32_t tokens) {
  SlotDialect dialect = SlotDialect::of(stored.state);
  dialect.with_checkpoints = true;
  StateWriter writer(stored, dialect.engine);
  lay_out_slot(stored, tokens, dialect, writer);
  return writer.as_session(archive, reader);
}

}  // namespace kvtrie
