#pragma once

#include "tools/engine/training/trained_model.h"

namespace kvtrie {

// Returns `count` tokens that quote short stretches of the text. Text seldom looks far back word
// for word, and with no such probes the heads that do so would seem not to matter.
std::vector<Token> draw_quotes(const TrainedModel& model, std::span<const Token> text, size_t count,
                               uint32_t seed);

}  // namespace kvtrie
