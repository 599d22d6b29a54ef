// The lossy codec quantises a cache's rows in the basis of a profile. lossy_trie.h explains how
// its segments are shared.

#include "format/codecs/lossy/lossy_trie.h"
#include "format/codecs/session_codec.h"

namespace kvtrie {
namespace {

class LossyCodec final : public SessionCodec {
 public:
  LossyCodec()
      : SessionCodec({.id = Codec::kLossy,
                      .name = "lossy",
                      .manner = "lossily",
                      .what_fits = kWhatCanBeLossy,
                      .is_lossy = true}) {}

  CodecFit fit(const CodecInput& input) const override {
    if (!can_be_lossy(input.layout)) return CodecFit::kUnfit;
    return has_lossy_choice(input.archive, input.options, input.info.identity, input.layout)
               ? CodecFit::kFits
               : CodecFit::kNeedsProfile;
  }

  bool uses_profile(const CodingOptions& /*options*/,
                    const CacheLayout& /*layout*/) const override {
    return true;
  }

  // The token list, and any section that the profile has no basis for, stay exact.
  bool store_section(const SectionJob& job, SectionPath& path) const override {
    const std::optional<LossyChoice> choice =
        choose_lossy(job.archive, job.plan.options, job.info.identity, job.source.section());
    return choice ? insert_lossy(job.archive, job.runtime, job.source, job.plan, *choice, path)
                  : SessionCodec::store_section(job, path);
  }
};

}  // namespace

const SessionCodec& lossy_codec() {
  static const LossyCodec codec;
  return codec;
}

}  // namespace kvtrie
