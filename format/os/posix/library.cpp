#include "format/os/library.h"

#include <dlfcn.h>

#include "codec/error.h"

namespace kvtrie {

void* load_function(const std::filesystem::path& module, const char* function, bool shares_symbols,
                    std::string_view what) {
  void* const handle =
      dlopen(module.c_str(), RTLD_NOW | (shares_symbols ? RTLD_GLOBAL : RTLD_LOCAL));
  void* const symbol = handle != nullptr ? dlsym(handle, function) : nullptr;
  if (symbol == nullptr) fail(ErrorKind::kUnsupported, "cannot load {}: {}", what, dlerror());
  return symbol;
}

void* find_loaded_function(const char* function) { return dlsym(RTLD_DEFAULT, function); }

}  // namespace kvtrie
