#include "tools/formats/llama/stored_state.h"

#include <algorithm>

#include "tools/formats/parsing/skeleton_file.h"

namespace kvtrie {
namespace {

constexpr std::string_view kHoldsMedia = "it holds images or sound; unpack it for llama-server";

[[noreturn]] void refuse(ErrorKind kind, const Session& session, std::string_view why,
                         Remedy remedy = Remedy::kNone) {
  fail(kind, remedy, "'{}' cannot be restored: {}", session.info.name, why);
}

// Returns one past the last position, if no position is held twice.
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

// Returns whether the checkpoint can stand for the last sections of the state.
bool agrees(const Session& session, const LlamaState& state, const Checkpoint& checkpoint) {
  const LlamaBody& part = state.trailer_bodies[checkpoint.body];
  if (checkpoint.tokens == 0 || part.size() > state.body.size()) return false;
  const auto alike = [&](const LlamaSection& ours, const LlamaSection& main) {
    const auto shape = [](const TensorRecord& record) {
      return std::pair(record.type, record.row_bytes);
    };
    if (ours.recurrent != main.recurrent || ours.groups.size() != 1 || main.groups.size() != 1)
      return false;
    const CellGroup& group = ours.groups.front();
    return end_position(session, ours) == checkpoint.tokens &&
           std::ranges::equal(group.keys, main.groups.front().keys, {}, shape, shape) &&
           std::ranges::equal(group.values, main.groups.front().values, {}, shape, shape);
  };
  const std::span<const LlamaSection> body = state.body;
  try {
    return std::ranges::equal(part, body.last(part.size()), alike) &&
           std::ranges::all_of(body.first(body.size() - part.size()), [](const LlamaSection& rest) {
             return !rest.recurrent && !rest.groups.empty() &&
                    unbroken_start(rest.groups.front()).first == 0;
           });
  } catch (const Error&) {
    return false;
  }
}

uint32_t last_checkpoint(const LlamaState& state, uint32_t most_tokens) {
  uint32_t best = 0;
  for (const Checkpoint& checkpoint : state.readable_checkpoints) {
    if (checkpoint.tokens <= most_tokens) best = std::max(best, checkpoint.tokens);
  }
  return best;
}

SlotMedia read_media(SessionReader& reader, const Session& session, LlamaState& state) {
  const SkeletonFile file(reader, session);
  try {
    return SlotMedia::read(file, state);
  } catch (const Error& error) {
    file.rethrow_damage();
    refuse(ErrorKind::kUnsupported, session, error.what());
  }
}

}  // namespace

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

std::optional<LlamaState> read_stored_layout(SessionReader& reader, const Session& session) {
  if (!is_llama_format(session.info.format) || session.info.is_tokens_only()) return std::nullopt;
  const SkeletonFile file(reader, session);
  LlamaReading reading = read_llama_state(file);
  file.rethrow_damage();
  return std::move(reading.state);
}

StoredState StoredState::read(SessionReader& reader, Session session) {
  StoredState stored = read_for_server(reader, std::move(session));
  if (stored.media) stored.refuse(ErrorKind::kUnsupported, kHoldsMedia);
  return stored;
}

StoredState StoredState::read_for_server(SessionReader& reader, Session session) {
  if (session.info.cut_short)
    kvtrie::refuse(ErrorKind::kCorrupt, session,
                   "the file was truncated when it was packed; save it again");
  std::optional<LlamaState> state;
  std::vector<Token> tokens = naming_damage(fmt::format("'{}'", session.info.name), [&] {
    state = read_stored_layout(reader, session);
    return reader.read_tokens(session);
  });
  if (session.info.is_tokens_only())
    return {.session = std::move(session), .tokens = std::move(tokens)};
  if (!state)
    kvtrie::refuse(ErrorKind::kUnsupported, session,
                   "it is not a llama.cpp cache that kvtrie knows");
  std::optional<SlotMedia> media;
  if (state->media != 0 && tokens.size() == state->tokens) {
    media = read_media(reader, session, *state);
  } else if (state->media != 0 || tokens_before_media(tokens) != tokens.size()) {
    kvtrie::refuse(ErrorKind::kUnsupported, session, kHoldsMedia);
  }

  const uint32_t cached = end_position(session, state->body.front());
  for (const LlamaSection& section : state->body) {
    if (end_position(session, section) != cached || cached > tokens.size()) {
      kvtrie::refuse(ErrorKind::kCorrupt, session, "its cells do not agree with its tokens");
    }
  }
  std::erase_if(state->readable_checkpoints, [&](const Checkpoint& checkpoint) {
    return checkpoint.tokens >= cached || !agrees(session, *state, checkpoint);
  });
  return {.session = std::move(session),
          .state = std::move(*state),
          .tokens = std::move(tokens),
          .cached_tokens = cached,
          .media = std::move(media)};
}

SlotMedia::Place StoredState::place_of(uint32_t token) const {
  // For text, x and y both equal the position.
  return media ? media->places[token]
               : SlotMedia::Place{token, token, token, static_cast<uint32_t>(tokens[token])};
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
  wanted = std::min(wanted, cached_tokens);
  const uint32_t count = media ? media->whole_chunks(wanted) : wanted;
  if (count == 0) return 0;
  // The token at position `count` attends to the window - 1 positions before it.
  const uint32_t first_needed = window != 0 && count >= window ? count - window + 1 : 0;
  const auto reaches = [&](const LlamaSection& section) {
    if (section.recurrent) return count == cached_tokens;
    if (count == cached_tokens && (window != 0 || &section != &state.body.front())) return true;
    const uint32_t first = unbroken_start(section.groups.front()).first;
    return first <= first_needed && first < count;
  };
  return std::ranges::all_of(state.body, reaches) ? count : last_checkpoint(state, count);
}

// Going back from a checkpoint to the one before it would cost far more than those rows.
uint32_t StoredState::usable(uint32_t wanted, uint32_t window) const {
  return std::max(restorable(usable_tokens(session.info, wanted), window),
                  last_checkpoint(state, wanted));
}

std::vector<const CellGroup*> StoredState::groups_for(uint32_t count) const {
  std::vector<const CellGroup*> groups;
  for (const LlamaSection& section : state.body) groups.push_back(&section.groups.front());
  const auto checkpoint = std::ranges::find(state.readable_checkpoints, count, &Checkpoint::tokens);
  if (checkpoint == state.readable_checkpoints.end()) return groups;
  const LlamaBody& part = state.trailer_bodies[checkpoint->body];
  for (size_t s = 0; s < part.size(); ++s)
    groups[groups.size() - part.size() + s] = &part[s].groups.front();
  return groups;
}

std::vector<const CellGroup*> StoredState::draft_groups_for(uint32_t count) const {
  if (!state.draft_body) return {};
  std::vector<const LlamaSection*> sections;
  for (const LlamaSection& section : state.trailer_bodies[*state.draft_body])
    sections.push_back(&section);
  const auto checkpoint = std::ranges::find(state.readable_checkpoints, count, &Checkpoint::tokens);
  if (checkpoint != state.readable_checkpoints.end() && checkpoint->draft_body) {
    const LlamaBody& part = state.trailer_bodies[*checkpoint->draft_body];
    for (size_t s = 0; s < part.size() && part.size() <= sections.size(); ++s)
      sections[sections.size() - part.size() + s] = &part[s];
  }
  std::vector<const CellGroup*> groups;
  try {
    for (const LlamaSection* const section : sections) {
      const uint32_t end = end_position(session, *section);
      if (end < count ||
          section->recurrent != state.trailer_bodies[*state.draft_body][groups.size()].recurrent)
        return {};
      const CellGroup& group = section->groups.front();
      if (end != count && (section->recurrent || unbroken_start(group).first != 0)) return {};
      groups.push_back(&group);
    }
  } catch (const Error&) {
    return {};
  }
  return groups;
}

template <class List, class Test>
size_t StoredState::index_in(const List& list, const Test& test) const {
  const auto found = std::ranges::find_if(list, test);
  if (found == list.end())
    refuse(ErrorKind::kUnsupported,
           "it was packed with another layout; unpack it and pack it again");
  return static_cast<size_t>(found - list.begin());
}

size_t StoredState::section_index(const CellGroup& group) const {
  const Section source = section_of(group);
  return index_in(session.layout.sections, [&](const Section& section) {
    return section.planes == source.planes && section.rows == source.rows;
  });
}

size_t StoredState::array_index(const TensorRecord& record) const {
  const Array source{.offset = record.offset, .size_bytes = record.row_bytes, .type = record.type};
  return index_in(session.layout.arrays, [&](const Array& array) { return array == source; });
}

void StoredState::refuse(ErrorKind kind, std::string_view why, Remedy remedy) const {
  kvtrie::refuse(kind, session, why, remedy);
}

}  // namespace kvtrie
