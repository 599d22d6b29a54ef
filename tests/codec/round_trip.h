#pragma once

#include "tests/support/blocks.h"
#include "tests/support/checks.h"

namespace kvtrie::test {

// Every target must write the same block, and read it back.
inline Bytes round_trip(const BlockShape& shape, const Bytes& content,
                        const Against& against = {}) {
  Bytes coded = encode(shape, content, against, all_kernels().back());
  for (const Kernels& kernels : all_kernels()) {
    INFO(kernels.target);
    REQUIRE((encode(shape, content, against, kernels) == coded));
    REQUIRE((decode(shape, coded, against, kernels) == content));
  }
  return coded;
}

}  // namespace kvtrie::test
