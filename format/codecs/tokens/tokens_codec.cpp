// The two codecs that keep only a session's tokens, and the recipe by which llama.cpp computes its
// cache again. The plain one stores the tokens in the trie, where they are shared. The coded one
// range-codes them under the model's probabilities, which is the smallest that a session gets.

#include <algorithm>

#include "codec/model/token_coder.h"
#include "format/codecs/session_codec.h"

namespace kvtrie {
namespace {

constexpr CodecTraits kPlainTraits{
    .id = Codec::kTokens,
    .name = "tokens",
    .manner = "as tokens",
    .what_fits = "only one sequence of text from llama.cpp can be computed again from its tokens",
    .keeps_rows = false,
    .needs_tokens = true};

// A recipe describes the caches of these formats, which are llama.cpp's.
constexpr std::array<std::string_view, 2> kFormatsWithRecipe{"ggsq", "ggsn"};

class TokensCodec : public SessionCodec {
 public:
  using SessionCodec::SessionCodec;

  // A picture in the cache has a token below 0, and cannot be computed again.
  CodecFit fit(const CodecInput& input) const override {
    if (std::ranges::count(kFormatsWithRecipe, input.info.format) == 0) return CodecFit::kUnfit;
    const std::vector<Token> tokens = input.read_tokens();
    const auto is_cache = [&](const Section& section) {
      const Recipe recipe = recipe_of(section);
      return section.first_position + section.rows <= tokens.size() && is_numeric(recipe.keys) &&
             is_numeric(recipe.values);
    };
    const bool fits = !tokens.empty() && std::ranges::min(tokens) >= 0 &&
                      std::ranges::all_of(std::span(input.layout.sections).subspan(1), is_cache);
    return fits ? CodecFit::kFits : CodecFit::kUnfit;
  }

  bool uses_profile(const CodingOptions& /*options*/,
                    const CacheLayout& /*layout*/) const override {
    return false;
  }
};

class CodedTokensCodec final : public TokensCodec {
 public:
  CodedTokensCodec()
      : TokensCodec({.id = Codec::kCodedTokens,
                     .name = kPlainTraits.name,
                     .only_level = kHighestLevel,
                     .manner = "as tokens at level 9",
                     .what_fits = kPlainTraits.what_fits,
                     .keeps_rows = false,
                     .needs_tokens = true,
                     .has_tokens_in_trie = false,
                     .decodes_with_model = true}) {}

  Bytes encode_tokens(Runtime& runtime, const SessionInfo& info,
                      std::span<const Token> tokens) const override {
    PortableModel& model = runtime.models.model_for(info);
    if (static_cast<uint32_t>(std::ranges::max(tokens)) >= model.shape().vocabulary)
      fail(ErrorKind::kModelMismatch, "'{}' has a token that its model has not", info.name);
    return kvtrie::encode_tokens(model, tokens, observer_for(runtime, info));
  }

  std::vector<Token> decode_tokens(Runtime& runtime, const Session& session) const override {
    return kvtrie::decode_tokens(runtime.models.model_for(session.info), session.token_code,
                                 session.info.tokens.value_or(0),
                                 observer_for(runtime, session.info));
  }

 private:
  // Progress is counted in bytes of the file, so each token stands for its share of them.
  static TokenObserver observer_for(Runtime& runtime, const SessionInfo& info) {
    return [&runtime, each = info.source_bytes / info.tokens.value_or(1)](size_t count) {
      runtime.progress.advance(count * each);
    };
  }
};

}  // namespace

const SessionCodec& tokens_codec() {
  static const TokensCodec codec(kPlainTraits);
  return codec;
}

const SessionCodec& coded_tokens_codec() {
  static const CodedTokensCodec codec;
  return codec;
}

}  // namespace kvtrie
