#include "tools/cli/flags/coding_flags.h"

#include "format/codecs/session_codec.h"

namespace kvtrie {

void CodingFlags::declare(Options& options) {
  options.choice(
      "codec", codec_names(), [this](size_t i) { settings_.codec = codec_names()[i]; },
      "exact, the default, gives the same bytes back; lossy is many times smaller, and needs a "
      "profile, which serve trains by itself;"
      " model is exact too, but decoding runs --model; tokens keeps only the tokens");
  options.choice(
      "quality", {kQualities[0].name, kQualities[1].name, kQualities[2].name},
      [this](size_t i) { settings_.quality = kQualities[i].name; },
      "for lossy: a mean KL divergence of about 0.002, 0.01 or 0.05 nats above the engine's own "
      "noise (default: high)");
  options.number(
      "max-kl", settings_.max_kl, 1e-4F, 1.0F,
      "for lossy: the whole divergence, as a bound that is kept to where a model can measure it");
  options.text("profile", "P.kvp", settings_.profile,
               "a profile from `kvtrie train`; the archive keeps it, and goes on using it for that "
               "model");
  options.number(
      "level", settings_.level, 1, kHighestLevel,
      "from 1, the fastest, to 9, the smallest (default: 6). Exact rows use a profile from 3 on. 2 "
      "to 6 write quick blocks, which release 1.0 cannot read. For model: "
      "how many ninths of the layers are run (default: 9). For tokens: 9 codes them under --model");
}

const CodecTraits& CodingFlags::codec() const {
  return traits(settings_.codec ? codec_named(*settings_.codec, settings_.level) : Codec::kExact);
}

const CodingSpec& CodingFlags::load(Context& context, const ModelSpec& model) {
  if (settings_.quality && settings_.max_kl)
    fail(ErrorKind::kInvalidArgument, "give --quality or --max-kl, not both");
  const bool is_lossy = codec().is_lossy;
  if ((settings_.quality || settings_.max_kl) && !is_lossy)
    fail(ErrorKind::kInvalidArgument,
         "--quality and --max-kl are for --codec lossy, which is never the default");
  spec_ = CodingSpec(settings_, model.identity(), context.files(), context.runtime());
  if (settings_.profile && settings_.level.value_or(kDefaultLevel) <= 2 && !is_lossy)
    context.note(fmt::format("level {} uses no profile", *settings_.level));
  return spec_;
}

}  // namespace kvtrie
