#include "tools/engine/engine.h"

#include <cstdlib>

#include "tools/engine/module.h"

namespace kvtrie {

std::unique_ptr<Engine> load_engine(const EngineOptions& options) {
  const char* const own = std::getenv("KVTRIE_ENGINE");
  const bool has_own = own != nullptr && *own != '\0';
  const std::filesystem::path module =
      has_own ? std::filesystem::absolute(own) : module_path("libkvtrie_llama.so");
  if (std::error_code ignored; !has_own && !std::filesystem::exists(module, ignored)) {
    fail(ErrorKind::kUnsupported,
         "this kvtrie was built without llama.cpp; run `./run build` in its sources, and set "
         "KVTRIE_ENGINE to "
         "build/lib/libkvtrie_llama.so there");
  }
  void* const make = load_function(module, "kvtrie_make_engine", true, "llama.cpp");
  return std::unique_ptr<Engine>(reinterpret_cast<MakeEngine*>(make)(options));
}

}  // namespace kvtrie
