#pragma once

#include <array>

#include "codec/bytes.h"

namespace kvtrie::test {

// Each feeds one family of parsers. It returns if the input was handled or refused with an Error,
// and aborts if a promise was broken.
void fuzz_archive(ByteView input);
void fuzz_block(ByteView input);
void fuzz_profile(ByteView input);  // .kvp files, predictors and profiled blocks
void fuzz_lossy(ByteView input);    // bases and lossy blocks
void fuzz_importer(ByteView input);
void fuzz_model(ByteView input);  // GGUF files
void fuzz_chat(ByteView input);   // text files and chats
void fuzz_text(ByteView input);   // notes, tokenizer.json and transcripts
std::vector<Bytes> text_seeds();
void fuzz_chunk(ByteView input);  // LMCache's profiled chunks
std::vector<Bytes> chunk_seeds();

struct FuzzTarget {
  std::string_view name;
  void (*run)(ByteView);
  std::vector<Bytes> (*seeds)();
};

const std::array<FuzzTarget, 10>& fuzz_targets();

}  // namespace kvtrie::test
