#include "tools/library/coding_spec.h"

#include <algorithm>

#include "format/codecs/session_codec.h"

namespace kvtrie {
namespace {

std::string other_model(const Profile& profile, const ModelIdentity& model) {
  return fmt::format("it was trained for {}, not {}", profile.identity.describe(),
                     model.describe());
}

float kl_of_quality(std::string_view name) {
  const auto* const quality = std::ranges::find(kQualities, name, &Quality::name);
  if (quality == kQualities.end())
    fail(ErrorKind::kInvalidArgument, "the quality is high, medium or low, not '{}'", name);
  return quality->kl;
}

}  // namespace

std::string describe_codec(const SessionInfo& info) {
  const CodecTraits& codec = traits(info.codec);
  if (codec.only_level != 0) return fmt::format("{} (level {})", codec.name, codec.only_level);
  if (!codec.is_lossy) return std::string(codec.name);
  const auto* const quality = std::ranges::find(kQualities, info.max_kl, &Quality::kl);
  return quality != kQualities.end() ? fmt::format("{} ({})", codec.name, quality->name)
                                     : fmt::format("{} (KL {})", codec.name, info.max_kl);
}

CodingSpec::CodingSpec(CodingSettings settings, const ModelIdentity& model, FileSystem& files,
                       Runtime& runtime)
    : settings_(std::move(settings)) {
  if (const int level = settings_.level.value_or(kDefaultLevel); level < 1 || level > kHighestLevel)
    fail(ErrorKind::kInvalidArgument, "the level is 1 to {}, not {}", kHighestLevel, level);
  if (settings_.codec) codec_ = codec_named(*settings_.codec, settings_.level);
  const float quality_kl = kl_of_quality(settings_.quality.value_or(kQualities.front().name));
  max_kl_ = is_lossy() ? settings_.max_kl.value_or(quality_kl) : 0;
  if (codec().decodes_with_model) {
    if (!runtime.models.has_model(model)) {
      fail(ErrorKind::kInvalidArgument, Remedy::kGiveModel,
           "storing sessions {} runs their model, from its GGUF file", codec().manner);
    }
    runtime.models.model_for({.identity = model});
  }
  if (!settings_.profile) return;
  profile_ = std::make_shared<const ProfileFile>(
      ProfileFile::read(*files.open(*settings_.profile, Access::kRead)));
  if (!profile_->profile().serves(model)) {
    fail(ErrorKind::kModelMismatch, Remedy::kTrainProfile, "{}",
         describe_misfit("this model", other_model(profile_->profile(), model)));
  }
}

CodingOptions CodingSpec::options() const {
  return {.codec = codec_,
          .level = settings_.level.value_or(codec().default_level),
          .profile = profile_.get(),
          .max_kl = max_kl_};
}

void CodingSpec::tell_risk(const ModelIdentity& model, const Notices& notices) const {
  if (!codec().has_tokens_in_trie) {
    notices.warn(
        fmt::format("at level 9 a session is found by name only, and its text is lost without this "
                    "very model, {}",
                    model.describe()));
  } else if (!codec().keeps_rows) {
    notices.note("only the tokens are kept, from which the model must compute a cache again");
  } else if (codec().decodes_with_model) {
    notices.note(fmt::format("decoding needs this very model, {}, and runs it", model.describe()));
  }
}

std::string CodingSpec::misfit(const ModelIdentity& model, const CacheLayout& layout) const {
  if (!profile_) return {};
  const Profile& profile = profile_->profile();
  if (!profile.serves(model)) return other_model(profile, model);
  const auto has_basis = [&](const Section& section) {
    return !profile.bases_for(SectionKind::of(section)).empty();
  };
  if (profile.fits(layout, kHighestLevel) || std::ranges::any_of(layout.sections, has_basis))
    return {};

  return fmt::format(
      "it predicts {}, and the cache has {}",
      profile.predictors.empty() ? "nothing" : profile.predictors.front().kind.describe(),
      has_rows(layout) ? SectionKind::of(layout.sections[layout.has_tokens ? 1 : 0]).describe()
                       : "no rows");
}

std::string CodingSpec::describe_misfit(std::string_view owner, std::string_view why) const {
  return fmt::format("{} is no profile for {}: {}", settings_.profile.value_or(""), owner, why);
}

void CodingSpec::check_bases(Archive* archive, const ModelIdentity& model,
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

}  // namespace kvtrie
