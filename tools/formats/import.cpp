#include "tools/formats/import.h"

#include <algorithm>

namespace kvtrie {

Import Import::opaque(const Source& file, std::string_view why) {
  return {.layout = opaque_layout(file.size()),
          .info = {.format = kOpaqueFormat},
          .warning = fmt::format("{}, so it is stored as opaque bytes", why)};
}

std::optional<uint32_t> Import::positions() const {
  std::optional<uint32_t> length;
  for (const Section& section : (decoded_layout ? *decoded_layout : layout).sections)
    length = std::max(length.value_or(0), section.first_position + section.rows);
  return length;
}

void Import::give_tokens(std::vector<Token> given, std::string_view owner) {
  const auto require = [&](bool holds, std::string_view otherwise) {
    if (!holds) fail(ErrorKind::kInvalidArgument, "{} {}", owner, otherwise);
  };
  if (layout.has_tokens)
    return require(given == tokens, "has other tokens of its own; give it none");
  require(info.format != kOpaqueFormat, fmt::format("{}; give it no tokens", warning));
  require(!is_batch,
          "holds a batch of sequences, which one token list cannot describe; split it, or give it "
          "none");
  const size_t length = positions().value_or(given.size());
  require(
      given.size() == length && length != 0 && length <= kMaxRows,
      fmt::format("holds {} tokens, and the list has {}; give just those that the model has run",
                  length, given.size()));
  require(std::ranges::min(given) >= 0, "cannot have a token below 0");
  layout.sections.insert(layout.sections.begin(),
                         token_section(layout.size_bytes, static_cast<uint32_t>(length)));
  layout.has_tokens = true;
  tokens = std::move(given);
}

}  // namespace kvtrie
