// A slot may hold pictures or sounds, its **media** (spec/interchange.md, "Media"). The file lists
// each of their cells as the token -1, so its tokens do not tell one picture from another. A search
// must, and so the proxy stores such a slot under another list, which is as long: there a medium,
// with the tokens that the model puts around it, is a **key** and then fillers.
#pragma once

#include "tools/formats/llama/llama_state.h"

namespace kvtrie {

constexpr Token kMediaCell = -1;
constexpr Token kMediaFiller = -2;  // All lower tokens are keys.

// Appends the key of the medium with this hash, and fillers up to `length` tokens in all.
void append_medium(Digest hash, uint32_t length, std::vector<Token>& tokens);

// Returns the number of tokens before the first medium.
uint32_t tokens_before_media(std::span<const Token> tokens);

// Returns a file's tokens with the keys and fillers of the prompt that it was computed from, or
// nothing if the two do not line up.
std::optional<std::vector<Token>> with_media_keys(std::span<const Token> file_tokens,
                                                  std::span<const Token> prompt);

// This is what it takes to write a part of such a file again.
struct SlotMedia {
  // A chunk describes a run of cells to the server, and names their picture or sound by its hash.
  struct Chunk {
    uint32_t first_token = 0;
    Bytes description;
  };
  // These are a cell's position, and then its x, y and token, as far as the file has those.
  using Place = std::array<uint32_t, 4>;

  std::vector<Token> tokens;  // These are the file's own.
  std::vector<Chunk> chunks;
  std::vector<Place> places;  // There is one for each token.

  // With M-RoPE, the cells of a picture share a position, so later positions are not the numbers of
  // their tokens. This changes the state's runs to count tokens, as those of a text do. Throws
  // kUnsupported if that cannot be done.
  static SlotMedia read(const Source& file, LlamaState& state);

  // Returns the most tokens, up to `count`, that do not end inside a chunk.
  uint32_t whole_chunks(uint32_t count) const;

  // Writes the packed list of the first `count` tokens, with their chunks.
  void write_list(uint32_t count, ByteWriter& out) const;
};

}  // namespace kvtrie
