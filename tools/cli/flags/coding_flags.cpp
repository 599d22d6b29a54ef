#include "tools/cli/flags/coding_flags.h"

#include <algorithm>

#include "format/codecs/session_codec.h"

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

std::string describe_codec(const SessionInfo& info) {
  if (!info.has_tokens_in_trie()) return "tokens (level 9)";
  if (!info.is_lossy()) return std::string(traits(info.codec).name);
  const auto* const quality = std::ranges::find(kQualities, info.max_kl, &Quality::kl);
  return quality != kQualities.end() ? fmt::format("lossy ({})", quality->name)
                                     : fmt::format("lossy (KL {})", info.max_kl);
}

void CodingFlags::declare(Options& options) {
  options.choice(
      "codec", codec_names(), [this](size_t i) { codec_ = codec_named(codec_names()[i], {}); },
      "exact, the default, gives the same bytes back; lossy needs a profile, and is many times "
      "smaller; model is exact too, but decoding runs --model; tokens keeps only the tokens");
  options.choice(
      "quality", {kQualities[0].name, kQualities[1].name, kQualities[2].name},
      [this](size_t i) { quality_kl_ = kQualities[i].kl; },
      "for lossy: a mean KL divergence of about 0.002, 0.01 or 0.05 nats (default: high)");
  options.number(
      "max-kl", max_kl_, 1e-4F, 1.0F,
      "for lossy: that divergence, as a bound that is kept to where a model can measure it");
  options.text("profile", "P.kvp", path_,
               "a profile from `kvtrie train`; the archive keeps it, and goes on using it for that "
               "model");
  options.number(
      "level", level_, 1, kHighestLevel,
      "from 1, the fastest, to 9, the smallest (default: 6). 1 and 2 use no profile. For model: "
      "how many ninths of the layers are run (default: 9). For tokens: 9 codes them under --model");
}

void CodingFlags::load(Context& context, const ModelIdentity& model) {
  if (quality_kl_ && max_kl_)
    fail(ErrorKind::kInvalidArgument, "give --quality or --max-kl, not both");
  if ((quality_kl_ || max_kl_) && !is_lossy())
    fail(ErrorKind::kInvalidArgument,
         "--quality and --max-kl are for --codec lossy, which is never the default");
  if (const SessionInfo info{.codec = codec(), .identity = model}; info.decodes_with_model()) {
    if (!model.is_known()) {
      fail(ErrorKind::kInvalidArgument, "--codec {} runs the model; give --model FILE.gguf",
           info.is_tokens_only() ? "tokens at level 9" : "model");
    }
    context.runtime().models.model_for(info);
  }
  if (!path_) return;
  const Profile& profile =
      profile_.emplace(ProfileFile::read(*context.files().open(*path_, Access::kRead))).profile();
  if (!profile.serves(model)) refuse("this model", other_model(profile, model));
  if (level_ && *level_ <= 2 && !is_lossy())
    context.note(fmt::format("level {} uses no profile", *level_));
}

Codec CodingFlags::codec() const {
  return codec_ == Codec::kTokens && level_ == kHighestLevel ? Codec::kCodedTokens
                                                             : codec_.value_or(Codec::kExact);
}

void CodingFlags::warn_of_risk(Context& context, const ModelIdentity& model) const {
  if (codec() == Codec::kCodedTokens) {
    context.warn(
        fmt::format("at level 9 a session is found by name only, and its text is lost without this "
                    "very model, {}",
                    model.describe()));
  } else if (codec() == Codec::kTokens) {
    context.note("only the tokens are kept; `resume` and `unpack --model` compute a cache again");
  } else if (codec() == Codec::kModel) {
    context.note(fmt::format("decoding needs this very model, {}, and runs it", model.describe()));
  }
}

CodingOptions CodingFlags::options() const {
  return {.codec = codec_ ? std::optional(codec()) : std::nullopt,
          .level = level_.value_or(codec_ == Codec::kModel ? kHighestLevel : kDefaultLevel),
          .profile = profile_ ? &*profile_ : nullptr,
          .max_kl = is_lossy() ? max_kl_.value_or(quality_kl_.value_or(kQualities[0].kl)) : 0};
}

std::string CodingFlags::misfit(const ModelIdentity& model, const CacheLayout& layout) const {
  if (!profile_) return {};
  const Profile& profile = profile_->profile();
  if (!profile.serves(model)) return other_model(profile, model);
  const auto has_basis = [&](const Section& section) {
    return !profile.bases_for(SectionKind::of(section)).empty();
  };
  if (profile.fits(layout, kHighestLevel) || std::ranges::any_of(layout.sections, has_basis))
    return {};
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

void CodingFlags::check_bases(Archive* archive, const ModelIdentity& model,
                              std::string_view name) const {
  if (!is_lossy()) return;
  const auto has_bases = [&](const Profile& profile) {
    return !profile.calibration.empty() && profile.serves(model);
  };
  const bool found =
      profile_ ? has_bases(profile_->profile())
               : archive != nullptr && std::ranges::any_of(archive->profiles(), [&](Digest id) {
                   return has_bases(archive->read_profile(id));
                 });
  if (!found) refuse_without_basis(name);
}

void CodingFlags::refuse(std::string_view owner, std::string_view why) const {
  fail(ErrorKind::kModelMismatch, "{} is no profile for {}: {}; `kvtrie train` makes one",
       path_.value_or(""), owner, why);
}

}  // namespace kvtrie
