#include "tools/serve/store/slot_thinner.h"

#include "tools/formats/llama/checkpoints.h"
#include "tools/library/lossy_conversion.h"

namespace kvtrie {

SlotThinner::SlotThinner(const SavedSlot& saved, const StoreOptions& options,
                         Repository& repository)
    : saved_(saved),
      runtime_(repository.runtime()),
      // Whatever the user trusts, a shifted slot never takes a sound one's place.
      trusted_(
          std::min(TrustPolicy::for_storing(options.trust, options.coding.is_lossy()).most_doubtful,
                   Origin::kContinued)),
      is_lossy_(options.coding.is_lossy()),
      is_needed_(saved.import.llama && saved.import.llama->has_state_or_window()),
      import_(saved.import) {
  const Source& whole = saved.file->file();
  if (!is_needed_) {
    file_.append(whole, 0, whole.size());
    return;
  }
  Archive* const archive = repository.exists() ? &repository.read() : nullptr;
  is_name_taken_ = archive != nullptr && has_pinned_namesake(*archive);
  const Thinning thinning(archive, runtime_, facts(), false);
  repository.release();
  file_ = with_checkpoints(whole, saved.import.llama.value(), thinning.kept());
  if (file_.size() == whole.size()) return;
  import_ = import_file(file_);
  import_.info = saved.import.info;
  if (saved.import.layout.has_detached_tokens()) import_.list_as(saved.import.tokens);
}

// A session that is to stay exact must not give way to one that is, or may become, lossy.
bool SlotThinner::is_pinned(const SessionInfo& info) const {
  const bool stays_exact = !info.has_lossy_past() && !info.labels.contains(kMayBecomeLossyLabel);
  return !info.name.starts_with(kServeNamePrefix) || !info.labels.contains(kMayBeThinnedLabel) ||
         (is_lossy_ && stays_exact) || key_tag_of(info) != saved_.key_tag;
}

bool SlotThinner::has_pinned_namesake(Archive& archive) const {
  bool has_one = false;
  survives_damage([&] {
    const std::optional<SessionEntry> entry = archive.find_session(saved_.name);
    if (!entry) return;
    const Session session = archive.read_session(*entry);
    if (!is_pinned(session.info) || session.info.is_tokens_only()) return;
    SessionReader(archive, runtime_).verify_quickly(session);
    has_one = true;
  });
  return has_one;
}

NewTurnFacts SlotThinner::facts() const {
  const auto tokens = static_cast<uint32_t>(import_.tokens.size());
  return {
      .name = saved_.name,
      .import = import_,
      .identity = saved_.model.identity,
      .rope_factors = saved_.model.rope_factors,
      .prompt_tokens = saved_.prompt_tokens != 0 ? std::min(saved_.prompt_tokens, tokens) : tokens,
      .edit_tokens = saved_.edit_tokens,
      .is_pinned = [this](const SessionInfo& info) { return is_pinned(info); },
      .trusted = trusted_};
}

Labels SlotThinner::labels() const {
  if (!is_needed_) return {};
  return {{kMayBeThinnedLabel, std::to_string(facts().prompt_tokens)}};
}

void SlotThinner::plan(Archive& archive) {
  if (is_needed_) thinning_.emplace(&archive, runtime_, facts(), true);
}

bool SlotThinner::apply(ArchiveWriter& archive) {
  return thinning_ && thinning_->apply(archive, [&](const Import& cut) {
    return session_name(cut, saved_.model, saved_.key_tag);
  });
}

}  // namespace kvtrie
