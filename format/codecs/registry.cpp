#include <fmt/ranges.h>

#include <algorithm>

#include "format/codecs/session_codec.h"

namespace kvtrie {

#define KVTRIE_CODEC(function) const SessionCodec& function();
#include "format/codecs/registry.inc"
#undef KVTRIE_CODEC

namespace {

const std::vector<const SessionCodec*>& registry() {
#define KVTRIE_CODEC(function) &function(),
  static const std::vector<const SessionCodec*> codecs{
#include "format/codecs/registry.inc"
  };
#undef KVTRIE_CODEC
  return codecs;
}

const SessionCodec* find_codec(Codec id) {
  const auto found = std::ranges::find_if(
      registry(), [&](const SessionCodec* codec) { return codec->traits.id == id; });
  return found != registry().end() ? *found : nullptr;
}

}  // namespace

const SessionCodec& session_codec(Codec codec) {
  const SessionCodec* const found = find_codec(codec);
  if (found == nullptr)
    fail(ErrorKind::kUnsupported, "there is no codec with the id {}", static_cast<int>(codec));
  return *found;
}

const CodecTraits* find_traits(Codec codec) {
  const SessionCodec* const found = find_codec(codec);
  return found != nullptr ? &found->traits : nullptr;
}

const CodecTraits& traits(Codec codec) { return session_codec(codec).traits; }

std::vector<std::string> codec_names() {
  std::vector<std::string> names;
  for (const SessionCodec* const codec : registry()) {
    if (codec->traits.only_level == 0) names.emplace_back(codec->traits.name);
  }
  return names;
}

Codec codec_named(std::string_view name, std::optional<int> level) {
  for (const int only_level : {level.value_or(0), 0}) {
    for (const SessionCodec* const codec : registry()) {
      if (codec->traits.name == name && codec->traits.only_level == only_level)
        return codec->traits.id;
    }
  }
  fail(ErrorKind::kInvalidArgument, "the codec is one of {}, not '{}'",
       fmt::join(codec_names(), ", "), name);
}

}  // namespace kvtrie
