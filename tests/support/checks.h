#pragma once

#include <catch2/catch_test_macros.hpp>
#include <cstdlib>
#include <optional>

#include "codec/error.h"

namespace kvtrie::test {

// The kind of Error that `work` throws, if any.
template <class Work>
std::optional<ErrorKind> error_of(const Work& work) try {
  work();
  return std::nullopt;
} catch (const Error& error) {
  return error.kind();
}

// `./run stress` asks for the full sweeps.
inline size_t sweep(size_t quick, size_t full) {
  return std::getenv("KVTRIE_STRESS") != nullptr ? full : quick;
}

}  // namespace kvtrie::test
