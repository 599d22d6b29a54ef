#include "tools/library/conversations.h"

#include <fmt/ranges.h>

#include "format/session/token_index.h"
#include "tools/library/conversation_groups.h"
#include "tools/library/conversation_titles.h"
#include "tools/library/selection.h"
#include "tools/library/served_sessions.h"
#include "tools/library/text_search.h"

namespace kvtrie {
namespace {

// An id has 48 bits, so that two of 10,000 are alike in one archive of five million.
constexpr size_t kIdDigits = 12;
constexpr size_t kFewestIdDigits = 4;
constexpr size_t kFingerprintDigits = 8;

// This is what one pass over the sessions' text finds of each.
struct Reading {
  const Footprint::Holder* holder = nullptr;
  uint64_t family = 0;
  uint32_t common = 0;
  bool has_text = false;
  bool matches = false;
  uint64_t opening = 0;
  uint32_t turns = 0;
  // The last two begin where it parts from the session before it, and from the one after.
  std::string title;
  std::string title_beside_previous;
  std::string title_beside_next;
};

class Reader {
 public:
  Reader(Archive& archive, Runtime& runtime, Vocabularies& vocabularies,
         const std::optional<std::string>& wanted)
      : archive_(archive), cache_(archive, runtime), vocabularies_(vocabularies), search_(wanted) {}

  // `previous` is the session that was read before, if that is of the same family.
  void read(Reading& reading, Reading* previous, ConversationGroups& groups) {
    const SessionInfo& info = reading.holder->info;
    std::span<const Token> tokens;
    const bool has_tokens =
        info.has_tokens_in_trie() && info.tokens && survives_damage([&] {
          tokens = cache_.read(archive_.read_session(archive_.require_session(info.name)));
        });
    const Vocabulary* const vocabulary = has_tokens ? vocabularies_.of(info.identity) : nullptr;
    if (previous == nullptr || vocabulary == nullptr) transcript_.reset();
    if (previous == nullptr) tokens_.clear();
    const size_t known = std::min({cache_.unchanged(), tokens_.size(), tokens.size()});
    reading.common = static_cast<uint32_t>(known) +
                     common_length(std::span(tokens_).subspan(known), tokens.subspan(known));
    tokens_.resize(reading.common);
    tokens_.insert(tokens_.end(), tokens.begin() + reading.common, tokens.end());

    if (previous != nullptr && transcript_)
      previous->title_beside_next = title_from(*transcript_, reading.common);
    const size_t kept_messages = vocabulary != nullptr ? read_text(*vocabulary, reading) : 0;
    groups.add({.family = reading.family,
                .is_named = !info.name.starts_with(kServeNamePrefix),
                .tokens = static_cast<uint32_t>(tokens.size()),
                .common = reading.common},
               transcript_ ? &*transcript_ : nullptr, kept_messages);
    reading.opening = groups.opening();
  }

 private:
  size_t read_text(const Vocabulary& vocabulary, Reading& reading) {
    const size_t unchanged = transcript_ ? reading.common : 0;
    Transcript& transcript = transcript_ ? *transcript_ : transcript_.emplace(vocabulary);
    const size_t kept_messages = transcript.read(tokens_, unchanged);
    reading.has_text = true;
    reading.turns = static_cast<uint32_t>(std::ranges::count(
        transcript.messages(), Transcript::Role::kUser, &Transcript::Message::role));
    reading.title = opening_title(transcript);
    reading.title_beside_previous = title_from(transcript, reading.common);

    // A match in the text that this session shares with the one before is not looked for again.
    const size_t shared = transcript.offset_of(unchanged);
    if (search_ && match_end_ > shared)
      match_end_ = search_->end_of_match(transcript.text(), shared);
    reading.matches = match_end_ != SIZE_MAX;
    return kept_messages;
  }

  Archive& archive_;
  TokenCache cache_;
  Vocabularies& vocabularies_;
  std::optional<TextSearch> search_;
  std::vector<Token> tokens_;
  std::optional<Transcript> transcript_;
  size_t match_end_ = SIZE_MAX;  // The first match in the transcript ends here.
};

class Survey {
 public:
  Survey(Archive& archive, const Footprint& footprint, const ConversationFilter& filter)
      : archive_(archive),
        footprint_(footprint),
        filter_(filter),
        vocabularies_(archive, filter.reader),
        counted_for_(footprint.shares.size()) {}

  Conversations run(Runtime& runtime) {
    read_sessions(runtime);
    name_models();
    std::map<uint32_t, std::vector<uint32_t>> members;
    std::map<uint64_t, uint32_t> opened;
    for (uint32_t i = 0; i < groups_.size(); ++i) {
      members[groups_[i].leader].push_back(i);
      opened[readings_[i].opening] += groups_[i].leader == i ? 1 : 0;
    }

    Conversations result;
    std::vector<std::vector<std::string>> meanings(filter_.ids.size());
    for (const auto& [leader, numbers] : members) {
      const uint64_t opening = readings_[leader].opening;
      StoredConversation conversation = describe(numbers, opened[opening] == 1 ? opening : 0);
      if (!is_named(conversation, meanings) || !has_age_and_model(conversation)) continue;
      const auto matches = [&](uint32_t i) { return readings_[i].matches; };
      if (!filter_.text || std::ranges::any_of(numbers, matches)) {
        conversation.stored_bytes = stored_bytes(numbers);
        result.selected.push_back(std::move(conversation));
      } else {
        for (const uint32_t i : numbers) result.unsearched += readings_[i].has_text ? 0 : 1;
      }
    }
    check_meanings(meanings);
    std::ranges::sort(result.selected, std::greater(), [&](const StoredConversation& one) {
      return std::pair(one.last_used_s, stored_ns_.at(one.latest));
    });
    return result;
  }

 private:
  void read_sessions(Runtime& runtime) {
    for (const Footprint::Holder& holder : footprint_.sessions) {
      const SessionInfo& info = holder.info;
      if (info.labels.contains(kSidecarLabel)) continue;
      const std::array<uint64_t, 3> family{info.identity.weights.low, key_tag_of(info),
                                           info.name.starts_with(kServeNamePrefix) ? 1U : 0U};
      readings_.push_back({.holder = &holder, .family = checksum_of(bytes_of(family))});
      stored_ns_[info.name] = info.modified_ns;
    }
    std::ranges::stable_sort(readings_, {}, [&](const Reading& reading) {
      return std::pair(reading.family, footprint_.runs.rank(reading.holder->last_tokens));
    });
    Reader reader(archive_, runtime, vocabularies_, filter_.text);
    ConversationGroups groups;
    for (size_t i = 0; i < readings_.size(); ++i) {
      const bool is_related = i != 0 && readings_[i - 1].family == readings_[i].family;
      reader.read(readings_[i], is_related ? &readings_[i - 1] : nullptr, groups);
    }
    groups_ = groups.finish();
  }

  std::string file_name_of(const ModelIdentity& model) {
    const Vocabulary* const vocabulary = vocabularies_.of(model);
    return vocabulary != nullptr ? vocabulary->file_name : "";
  }

  // Models of one name are told apart by their files' names, or else by their fingerprints.
  void name_models() {
    std::map<Digest, const ModelIdentity*> models;
    for (const Reading& reading : readings_) {
      const ModelIdentity& model = reading.holder->info.identity;
      if (model.is_known()) models[model.weights] = &model;
    }
    std::map<std::string, int> uses;
    const auto with_file = [&](const ModelIdentity& model) {
      return fmt::format("{} ({})", model.name, file_name_of(model));
    };
    for (const auto& [weights, model] : models) {
      ++uses[model->name];
      ++uses[with_file(*model)];
    }
    for (const auto& [weights, model] : models) {
      model_names_[weights] =
          uses[model->name] == 1 ? model->name
          : uses[with_file(*model)] == 1 && !file_name_of(*model).empty()
              ? with_file(*model)
              : fmt::format("{} ({})", model->name, to_hex(weights).substr(0, kFingerprintDigits));
    }
  }

  std::string title_of(std::span<const uint32_t> numbers, const Reading& latest) const {
    // The conversation's own text begins where it parts from the closest other one.
    std::pair<uint32_t, std::string> own;
    for (const uint32_t i : numbers) {
      const uint32_t leader = groups_[i].leader;
      if (i != 0 && groups_[i - 1].leader != leader)
        own = std::max(own, {readings_[i].common, readings_[i].title_beside_previous});
      if (i + 1 < groups_.size() && groups_[i + 1].leader != leader)
        own = std::max(own, {readings_[i + 1].common, readings_[i].title_beside_next});
    }
    return !own.second.empty()     ? own.second
           : !latest.title.empty() ? latest.title
                                   : latest.holder->info.name;
  }

  // `opening` is 0 unless it tells the conversation from all others.
  StoredConversation describe(std::span<const uint32_t> numbers, uint64_t opening) {
    const auto info_of = [&](uint32_t i) -> const SessionInfo& {
      return readings_[i].holder->info;
    };
    const Reading& latest = readings_[std::ranges::max(numbers, {}, [&](uint32_t i) {
      return std::pair(groups_[i].is_tip, info_of(i).modified_ns);
    })];
    std::vector<uint32_t> in_order(numbers.begin(), numbers.end());
    std::ranges::stable_sort(in_order, {}, [&](uint32_t i) { return info_of(i).tokens; });
    const SessionInfo& info = latest.holder->info;
    const uint64_t hash = opening != 0 ? opening : session_key(info_of(in_order[0]).name).low;
    StoredConversation conversation{.id = fmt::format("{:016x}", hash).substr(0, kIdDigits),
                                    .title = title_of(numbers, latest),
                                    .model = model_names_[info.identity.weights],
                                    .identity = info.identity,
                                    .latest = info.name,
                                    .turns = latest.turns,
                                    .tokens = info.tokens.value_or(0),
                                    .has_text = latest.has_text};
    for (const uint32_t i : in_order) {
      conversation.sessions.push_back(info_of(i).name);
      conversation.last_used_s = std::max({conversation.last_used_s, info_of(i).stored_s,
                                           archive_.read_use(info_of(i).name).last_s});
    }
    return conversation;
  }

  uint64_t stored_bytes(std::span<const uint32_t> numbers) {
    if (numbers.size() == 1) return readings_[numbers.front()].holder->stored_bytes;
    uint64_t size_bytes = 0;
    std::vector<uint32_t> pending;
    for (const uint32_t i : numbers) {
      size_bytes += readings_[i].holder->record_bytes;
      std::ranges::copy(readings_[i].holder->shares, std::back_inserter(pending));
    }
    for (const uint32_t mark = numbers.front() + 1; !pending.empty();) {
      const uint32_t number = pending.back();
      const Footprint::Share& share = footprint_.shares[number];
      pending.pop_back();
      if (std::exchange(counted_for_[number], mark) == mark) continue;
      if (share.content != Content::kProfiles) size_bytes += share.size_bytes;
      pending.insert(pending.end(), share.needs.begin(), share.needs.end());
    }
    return size_bytes;
  }

  // Adds the conversation to the meanings of each id that stands for it.
  bool is_named(const StoredConversation& conversation,
                std::vector<std::vector<std::string>>& meanings) const {
    bool is_meant = filter_.ids.empty();
    for (size_t i = 0; i < filter_.ids.size(); ++i) {
      const std::string& id = filter_.ids[i];
      if (stored_ns_.contains(id) ? std::ranges::count(conversation.sessions, id) == 0
                                  : id.size() < kFewestIdDigits || !conversation.id.starts_with(id))
        continue;
      meanings[i].push_back(conversation.id);
      is_meant = true;
    }
    return is_meant;
  }

  void check_meanings(const std::vector<std::vector<std::string>>& meanings) const {
    for (size_t i = 0; i < meanings.size(); ++i) {
      if (meanings[i].size() > 1) {
        fail(ErrorKind::kInvalidArgument, "the ids {} all begin with '{}'; give more digits",
             fmt::join(meanings[i], ", "), filter_.ids[i]);
      }
      if (meanings[i].empty() && !filter_.skips_missing) {
        fail(ErrorKind::kInvalidArgument, "{} has no conversation or session '{}'{}",
             archive_.path().string(), filter_.ids[i],
             filter_.ids[i].size() < kFewestIdDigits ? "; an id needs at least four digits" : "");
      }
    }
  }

  bool has_age_and_model(const StoredConversation& conversation) {
    if (conversation.last_used_s > filter_.unused_since_s.value_or(INT64_MAX)) return false;
    if (!filter_.model) return true;
    const ModelIdentity& model = conversation.identity;
    const std::string wanted = folded_text(*filter_.model);
    const std::string file = folded_text(file_name_of(model));
    const std::string name = folded_text(conversation.model + " ");
    // A name's first words stand for all the quantisations of a model.
    return model.is_known() &&
           (name.starts_with(wanted + " ") || name.starts_with(wanted + "-") || file == wanted ||
            file + ".gguf" == std::filesystem::path(wanted).filename() ||
            (wanted.size() >= kFingerprintDigits && to_hex(model.weights).starts_with(wanted)));
  }

  Archive& archive_;
  const Footprint& footprint_;
  const ConversationFilter& filter_;
  Vocabularies vocabularies_;
  std::vector<Reading> readings_;
  std::vector<ConversationGroups::Group> groups_;
  std::unordered_map<std::string_view, int64_t> stored_ns_;  // This is by the sessions' names.
  std::map<Digest, std::string> model_names_;
  std::vector<uint32_t> counted_for_;  // This marks the conversation that last counted each share.
};

}  // namespace

Conversations find_conversations(Archive& archive, Runtime& runtime, const Footprint& footprint,
                                 const ConversationFilter& filter) {
  return Survey(archive, footprint, filter).run(runtime);
}

std::vector<std::string> session_names(std::span<const StoredConversation> conversations) {
  std::vector<std::string> names;
  for (const StoredConversation& conversation : conversations)
    names.insert(names.end(), conversation.sessions.begin(), conversation.sessions.end());
  return names;
}

}  // namespace kvtrie
