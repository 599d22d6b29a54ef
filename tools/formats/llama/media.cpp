#include "tools/formats/llama/media.h"

#include <algorithm>
#include <utility>

namespace kvtrie {
namespace {

using Place = SlotMedia::Place;

// A chunk's description has no pixels, and takes about 200 bytes.
constexpr uint32_t kMostDescriptionBytes = 1 << 16;

void require(bool holds, std::string_view otherwise) {
  if (!holds) fail(ErrorKind::kUnsupported, "{}", otherwise);
}

void read_list(SourceCursor& in, const LlamaState& state, SlotMedia& media) {
  in.seek(state.tokens_offset);
  while (media.tokens.size() < state.tokens) media.tokens.push_back(in.i32());
  in.skip(sizeof(state.media));
  for (uint32_t i = 0; i < state.media; ++i) {
    const uint32_t first = in.u32();
    require(first < state.tokens && media.tokens[first] == kMediaCell &&
                (i == 0 || first > media.chunks.back().first_token),
            "its media do not agree with its tokens");
    media.chunks.push_back({.first_token = first});
  }
  for (SlotMedia::Chunk& chunk : media.chunks) {
    const uint32_t size = in.u32();
    require(size <= kMostDescriptionBytes, "the description of a medium is too long");
    const ByteView bytes = in.bytes(size);
    chunk.description.assign(bytes.begin(), bytes.end());
  }
}

// The section must have a cell for each of the first tokens.
void read_places(SourceCursor& in, const LlamaSection& section, std::vector<Place>& places) {
  const CellGroup& group = section.groups.front();
  auto place = places.begin();
  for (const PositionRun& run : group.runs) {
    for (uint32_t cell = run.first_cell; cell < run.first_cell + run.count; ++cell, ++place) {
      in.seek(group.cells_offset + uint64_t{cell} * group.cell_words * sizeof(uint32_t));
      (*place)[0] = in.u32();
      in.skip(sizeof(uint32_t));
      for (uint32_t word = 1; word <= section.extra_words; ++word) (*place)[word] = in.u32();
    }
  }
}

void count_runs_in_tokens(std::span<const Place> places, LlamaBody& body) {
  for (LlamaSection& section : body) {
    for (CellGroup& group : section.groups) {
      require(section.recurrent || group.cells == places.size(),
              "it has a sliding window over pictures whose cells share positions");
      uint32_t tokens = 0;
      for (PositionRun& run : group.runs) {
        // A recurrent state has the position of the last token that it has seen.
        const auto after = std::ranges::upper_bound(places, run.first_position, {},
                                                    [](const Place& place) { return place[0]; });
        run.first_position = section.recurrent ? static_cast<uint32_t>(after - places.begin()) - 1
                                               : std::exchange(tokens, tokens + run.count);
      }
    }
  }
}

}  // namespace

void append_medium(Digest hash, uint32_t length, std::vector<Token>& tokens) {
  constexpr uint64_t kKeys = uint64_t{1} << 30;
  // Another size of the same picture must part from this one at its first token.
  tokens.push_back(kMediaFiller - 1 - static_cast<Token>((hash.low + length) % kKeys));
  tokens.insert(tokens.end(), length - 1, kMediaFiller);
}

uint32_t tokens_before_media(std::span<const Token> tokens) {
  return static_cast<uint32_t>(std::ranges::find_if(tokens, [](Token token) { return token < 0; }) -
                               tokens.begin());
}

std::optional<std::vector<Token>> with_media_keys(std::span<const Token> file_tokens,
                                                  std::span<const Token> prompt) {
  std::vector<Token> keyed(file_tokens.begin(), file_tokens.end());
  bool lacks_cells = false;  // The latest key has had no cell of a medium yet.
  for (size_t i = 0; i < keyed.size(); ++i) {
    const Token wanted = i < prompt.size() ? prompt[i] : std::max(keyed[i], 0);
    if ((lacks_cells && wanted != kMediaFiller) || (wanted >= 0 && wanted != keyed[i]))
      return std::nullopt;
    lacks_cells = (lacks_cells || wanted < kMediaFiller) && keyed[i] != kMediaCell;
    keyed[i] = wanted;
  }
  return keyed;
}

SlotMedia SlotMedia::read(const Source& file, LlamaState& state) {
  SourceCursor in(file);
  SlotMedia media;
  read_list(in, state, media);
  for (uint32_t i = 0; i < state.tokens; ++i)
    media.places.push_back({i, i, i, static_cast<uint32_t>(media.tokens[i])});

  const LlamaSection& first = state.body.front();
  if (first.recurrent || first.groups.size() != 1) return media;
  const CellGroup& group = first.groups.front();
  if (group.cells == 0 || group.runs.front().first_position != 0) return media;
  require(group.cells <= state.tokens && group.cell_words != 0,
          "its cells do not agree with its tokens");
  read_places(in, first, media.places);
  const std::span<const Place> held = std::span(media.places).first(group.cells);
  require(std::ranges::is_sorted(held, {}, [](const Place& place) { return place[0]; }),
          "its positions are out of order");
  const auto has_same_position = [](const Place& a, const Place& b) { return a[0] == b[0]; };
  if (std::ranges::adjacent_find(held, has_same_position) == held.end()) return media;

  count_runs_in_tokens(held, state.body);
  for (const Checkpoint& checkpoint : state.readable_checkpoints)
    count_runs_in_tokens(held, state.trailer_bodies[checkpoint.body]);
  state.draft_body.reset();
  return media;
}

uint32_t SlotMedia::whole_chunks(uint32_t count) const {
  if (count >= tokens.size() || tokens[count] != kMediaCell) return count;
  const auto after = std::ranges::upper_bound(chunks, count, {}, &Chunk::first_token);
  return after != chunks.begin() ? std::prev(after)->first_token : 0;
}

void SlotMedia::write_list(uint32_t count, ByteWriter& out) const {
  const std::span kept(chunks.begin(),
                       std::ranges::lower_bound(chunks, count, {}, &Chunk::first_token));
  Bytes list;
  ByteWriter fields(list);
  fields.bytes(bytes_of(std::array{UINT32_MAX, 1U, count}));
  fields.bytes(bytes_of(std::span(tokens).first(count)));
  fields.u32(static_cast<uint32_t>(kept.size()));
  for (const Chunk& chunk : kept) fields.u32(chunk.first_token);
  for (const Chunk& chunk : kept) {
    fields.u32(static_cast<uint32_t>(chunk.description.size()));
    fields.bytes(chunk.description);
  }
  const size_t words = (list.size() + sizeof(Token) - 1) / sizeof(Token);
  list.resize(words * sizeof(Token));
  out.u32(static_cast<uint32_t>(words));
  out.bytes(list);
}

}  // namespace kvtrie
