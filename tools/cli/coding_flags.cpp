#include "tools/cli/coding_flags.h"

namespace kvtrie {
namespace {

std::string other_model(const Profile& profile, const ModelIdentity& model) {
  return fmt::format("it was trained for {}, not {}", profile.identity.describe(),
                     model.describe());
}

// Null if it has no rows of K and V.
const Section* first_rows(const CacheLayout& layout) {
  const size_t index = layout.has_tokens ? 1 : 0;
  return index < layout.sections.size() ? &layout.sections[index] : nullptr;
}

}  // namespace

void CodingFlags::declare(Options& options) {
  options.choice("codec", {"exact"}, [this](size_t) { codec_given_ = true; }, "how rows are coded");
  options.text("profile", "P.kvp", path_,
               "a profile from `kvtrie train`; the archive keeps it, and goes on using it for that "
               "model");
  options.number("level", level_, 1, kHighestLevel,
                 "from 1, the fastest, to 9, the smallest (default: 6). 1 and 2 use no profile");
}

void CodingFlags::load(Context& context, const ModelIdentity& model) {
  if (!path_) return;
  const Profile& profile =
      profile_.emplace(ProfileFile::read(*context.files().open(*path_, Access::kRead))).profile();
  if (!profile.serves(model)) refuse("this model", other_model(profile, model));
  if (level_ && *level_ <= 2) context.note(fmt::format("level {} uses no profile", *level_));
}

CodingOptions CodingFlags::options() const {
  return {.level = level_.value_or(kDefaultLevel), .profile = profile_ ? &*profile_ : nullptr};
}

std::string CodingFlags::misfit(const ModelIdentity& model, const CacheLayout& layout) const {
  if (!profile_) return {};
  const Profile& profile = profile_->profile();
  if (!profile.serves(model)) return other_model(profile, model);
  if (profile.fits(layout, kHighestLevel)) return {};
  const Section* const section = first_rows(layout);
  return fmt::format(
      "it predicts {}, and the cache has {}",
      profile.predictors.empty() ? "nothing" : profile.predictors.front().kind.describe(),
      section != nullptr ? SectionKind::of(*section).describe() : "no rows");
}

void CodingFlags::check_fit(const ModelIdentity& model, const CacheLayout& layout,
                            std::string_view owner) const {
  if (first_rows(layout) == nullptr) return;
  if (const std::string why = misfit(model, layout); !why.empty()) refuse(owner, why);
}

void CodingFlags::refuse(std::string_view owner, std::string_view why) const {
  fail(ErrorKind::kModelMismatch, "{} is no profile for {}: {}; `kvtrie train` makes one",
       path_.value_or(""), owner, why);
}

}  // namespace kvtrie
