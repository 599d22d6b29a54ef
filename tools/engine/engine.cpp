#include "tools/engine/engine.h"

#include <cstdlib>

#include "tools/engine/module.h"

namespace kvtrie {

std::unique_ptr<Engine> load_engine([[maybe_unused]] const EngineOptions& options) {
#ifdef KVTRIE_ENGINE_MODULE
  const char* const own = std::getenv("KVTRIE_ENGINE");
  const std::filesystem::path module = own != nullptr && *own != '\0'
                                           ? std::filesystem::absolute(own)
                                           : module_path(KVTRIE_ENGINE_MODULE);
  void* const make = load_function(module, "kvtrie_make_engine", true, "llama.cpp");
  return std::unique_ptr<Engine>(reinterpret_cast<MakeEngine*>(make)(options));
#else
  fail(ErrorKind::kUnsupported,
       "this kvtrie was built without llama.cpp; build it with -DKVTRIE_WITH_LLAMA=ON");
#endif
}

}  // namespace kvtrie
