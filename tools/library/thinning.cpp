#include "tools/library/thinning.h"

#include <algorithm>
#include <charconv>

#include "tools/formats/llama/checkpoints.h"
#include "tools/formats/llama/llama_restore.h"
#include "tools/library/kept_points.h"
#include "tools/library/served_sessions.h"

namespace kvtrie {
namespace {

// A chat template may drop this many of a prompt's last tokens from the next turn.
constexpr uint32_t kTailTokens = 4;
// This many of a slot's last checkpoints may be of its last prompt, even if that is a retry.
constexpr size_t kLastCheckpoints = 3;

std::optional<uint32_t> prompt_tokens_of(const SessionInfo& info) {
  const auto label = info.labels.find(kMayBeThinnedLabel);
  if (label == info.labels.end()) return std::nullopt;
  const std::string& text = label->second;
  uint32_t tokens = 0;
  const bool is_number =
      std::from_chars(text.data(), text.data() + text.size(), tokens).ec == std::errc();
  return is_number ? std::optional(tokens) : std::nullopt;
}

// Returns whether the same server could restore both.
bool is_alike(const Session& other, const NewTurnFacts& turn) {
  const auto first_planes = [](const CacheLayout& layout) {
    return layout.sections.size() > 1 ? layout.sections[1].plane_shapes()
                                      : std::vector<PlaneShape>();
  };
  const Rotation rotation = turn.import.info.identity.rotation;
  return first_planes(other.layout) == first_planes(turn.import.layout) &&
         (rotation == Rotation::kUnknown || rotation == other.info.identity.rotation) &&
         recorded_factors(other.info) == turn.rope_factors;
}

std::set<uint32_t> points_within(const StoredState& stored, uint32_t common) {
  const std::vector<uint32_t> lengths = checkpoint_lengths(stored.state);
  std::set<uint32_t> points(lengths.begin(), lengths.end());
  points.insert(stored.cached_tokens);
  points.erase(points.upper_bound(common), points.end());
  points.erase(0);
  return points;
}

}  // namespace

Thinning::Thinning(Archive* archive, Runtime& runtime, const NewTurnFacts& turn,
                   bool keeps_checkpoints)
    : runtime_(runtime), name_(turn.name) {
  const auto end = static_cast<uint32_t>(turn.import.tokens.size());
  std::set<uint32_t> points;
  std::set<uint32_t> branches{turn.edit_tokens};
  const auto consider = [&](SessionReader& reader, Session& other, uint32_t common) {
    const std::optional<uint32_t> prompt = prompt_tokens_of(other.info);
    if (!prompt || turn.is_pinned(other.info) || !is_alike(other, turn)) return;
    // Another reply to the same prompt is no later turn: the user may yet go on from either. A
    // session with no reply ends where a message does, so any change to its last tokens is an edit.
    const bool has_reply = *prompt < other.info.tokens;
    const bool is_continued =
        common == other.info.tokens ||
        (has_reply && common + kTailTokens >= *prompt && turn.prompt_tokens > *prompt);
    const Origin origin = turn.import.info.origin;
    if (!is_continued || origin > std::max(other.info.origin, turn.trusted)) {
      branches.insert(common);
    } else if (other.info.origin <= std::max(origin, turn.trusted)) {
      superseded_.emplace_back(StoredState::read_for_server(reader, std::move(other)), common);
      points.merge(points_within(superseded_.back().first, common));
    }
  };
  if (archive != nullptr) {
    SessionReader reader(*archive, runtime);
    survives_damage([&] {
      TokenIndex(*archive, reader)
          .visit_sessions_along(
              turn.identity, turn.import.tokens, [&](Session& other, uint32_t common) {
                try {
                  consider(reader, other, common);
                } catch (const Error& error) {
                  // A session that cannot be understood stays as it is.
                  if (error.kind() == ErrorKind::kIo || error.kind() == ErrorKind::kInterrupted)
                    throw;
                }
              });
    });
  }
  // The server still has checkpoints that earlier turns thinned out. Taking those up again would
  // have every save code other ones, so only a branch brings one back.
  uint32_t last_prompt = 0;
  for (const auto& [stored, common] : superseded_)
    last_prompt = std::max(last_prompt, prompt_tokens_of(stored.session.info).value_or(0));
  const std::vector<uint32_t> own = checkpoint_lengths(turn.import.llama.value());
  for (size_t i = 0; i < own.size(); ++i) {
    const auto branch = branches.lower_bound(own[i]);
    const bool is_at_branch =
        branch != branches.end() && (i + 1 == own.size() || *branch < own[i + 1]);
    if (keeps_checkpoints || own[i] + kTailTokens >= last_prompt || is_at_branch ||
        i + kLastCheckpoints >= own.size())
      points.insert(own[i]);
  }
  points.insert(end);
  needed_ = kept_ = kept_points(points, branches);
  needed_.erase(end);
  for (const uint32_t checkpoint : own) needed_.erase(checkpoint);
  // The shortest sessions go first, so that those that are cut already need not change.
  std::ranges::stable_sort(superseded_, {},
                           [](const auto& pair) { return pair.first.cached_tokens; });
}

bool Thinning::thin(StoredState stored, uint32_t common, ArchiveWriter& archive,
                    SessionWriter& writer, const NameOf& name_of) {
  const std::string old_name = stored.session.info.name;
  std::set<uint32_t> own = points_within(stored, common);
  std::erase_if(own, [&](uint32_t point) { return needed_.erase(point) == 0; });
  if (own.contains(stored.cached_tokens) && own.size() == 1 + stored.state.checkpoints)
    return false;
  const Use use = archive.read_use(old_name);
  // The new turn has replaced a session of its own name already.
  if (old_name != name_) writer.remove(old_name);
  Import facts{.layout = stored.session.layout, .info = stored.session.info};
  std::string name;
  // A session that has the name has that point, and is not replaced.
  for (; !own.empty(); own.erase(*own.rbegin())) {
    facts.tokens.assign(stored.tokens.begin(), stored.tokens.begin() + *own.rbegin());
    name = name_of(facts);
    if (!archive.find_session(name)) break;
  }
  if (own.empty()) return true;
  std::erase_if(stored.state.readable_checkpoints,
                [&](const Checkpoint& checkpoint) { return !own.contains(checkpoint.tokens); });
  SessionReader reader(archive, runtime_);
  Session cut = cut_session(archive, reader, stored, *own.rbegin());
  cut.info.name = name;
  if (tokens_before_media(facts.tokens) == facts.tokens.size())
    cut.info.labels.erase(kProjectorLabel);
  cut.info.labels[kMayBeThinnedLabel] = std::to_string(*own.rbegin());
  writer.put(cut);
  if (use.count != 0) archive.put_use(name, use);
  return true;
}

bool Thinning::apply(ArchiveWriter& archive, const NameOf& name_of) {
  bool has_changed = false;
  if (superseded_.empty()) return false;
  archive.transact([&] {
    SessionWriter writer(archive, runtime_);
    for (auto& [stored, common] : superseded_)
      has_changed = thin(std::move(stored), common, archive, writer, name_of) || has_changed;
  });
  return has_changed;
}

}  // namespace kvtrie
