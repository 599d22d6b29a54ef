// libFuzzer's entry points. KVTRIE_FUZZ_TARGET names the target, and the seeds are written to the
// folder that KVTRIE_FUZZ_CORPUS names.

#include <fmt/format.h>

#include <cstdlib>
#include <fstream>

#include "tests/fuzz/targets.h"

namespace {
const kvtrie::test::FuzzTarget* chosen = nullptr;
}

extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  const char* const name = std::getenv("KVTRIE_FUZZ_TARGET");
  for (const kvtrie::test::FuzzTarget& target : kvtrie::test::fuzz_targets()) {
    if (name != nullptr && target.name == name) chosen = &target;
  }
  if (chosen == nullptr) {
    fmt::print(stderr,
               "set KVTRIE_FUZZ_TARGET to archive, block, profile, lossy, state, importer, model, "
               "chat, text or chunk\n");
    std::exit(2);
  }
  if (const char* const corpus = std::getenv("KVTRIE_FUZZ_CORPUS")) {
    size_t number = 0;
    for (const kvtrie::Bytes& seed : chosen->seeds()) {
      std::ofstream(fmt::format("{}/seed-{}", corpus, number++), std::ios::binary)
          << kvtrie::text_of(seed);
    }
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  chosen->run({data, size});
  return 0;
}
