#pragma once

#include "tools/formats/gguf/gguf_model.h"
#include "tools/formats/llama/llama_state.h"

namespace kvtrie {

// Each returns why this model cannot have made the cache or the tokens, or an empty string if it
// can have. A shape proves no more than that: many models have the same one.
std::string misfit(const GgufModel& model, const LlamaState& state);
std::string misfit(const GgufModel& model, const CacheLayout& layout);  // of a file of tensors
std::string misfit(const GgufModel& model, std::span<const Token> tokens);

// Throws unless `why` is empty.
void refuse_misfit(std::string_view why, std::string_view owner, std::string_view model);

}  // namespace kvtrie
