#include "tools/engine/engine.h"

#include <dlfcn.h>

#include "codec/error.h"

namespace kvtrie {

std::unique_ptr<Engine> load_engine([[maybe_unused]] const EngineOptions& options) {
#ifdef KVTRIE_ENGINE_MODULE
  // The module is never unloaded: llama.cpp's backends keep threads and static state.
  const std::filesystem::path module =
      std::filesystem::read_symlink("/proc/self/exe").parent_path() / KVTRIE_ENGINE_MODULE;
  void* const handle = dlopen(module.c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* const symbol = handle != nullptr ? dlsym(handle, "kvtrie_make_engine") : nullptr;
  if (symbol == nullptr) fail(ErrorKind::kUnsupported, "cannot load llama.cpp: {}", dlerror());
  return std::unique_ptr<Engine>(reinterpret_cast<MakeEngine*>(symbol)(options));
#else
  fail(ErrorKind::kUnsupported,
       "this kvtrie was built without llama.cpp; build it with -DKVTRIE_WITH_LLAMA=ON");
#endif
}

}  // namespace kvtrie
