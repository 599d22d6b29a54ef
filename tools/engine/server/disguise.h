#pragma once

// A server finds what it can reuse by tokens alone, in its slots and in its cache in memory. Rows
// that were changed for a trial must never be found so, even if kvtrie is killed before it has
// erased them. The list of tokens in a slot file plays no part in computing, so such rows are
// listed under other tokens, which are mostly random and which no prompt will ever have.

#include <span>
#include <vector>

#include "codec/model/weights.h"

namespace kvtrie {

std::vector<Token> disguised_tokens(size_t count, uint32_t vocabulary);
bool is_disguised(std::span<const Token> tokens);

}  // namespace kvtrie
