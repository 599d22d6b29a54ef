#include "tools/engine/module.h"

#include <dlfcn.h>

namespace kvtrie {

void* load_function(const std::filesystem::path& module, const char* function, bool shares_symbols,
                    std::string_view what) {
  void* const handle =
      dlopen(module.c_str(), RTLD_NOW | (shares_symbols ? RTLD_GLOBAL : RTLD_LOCAL));
  void* const symbol = handle != nullptr ? dlsym(handle, function) : nullptr;
  if (symbol == nullptr) fail(ErrorKind::kUnsupported, "cannot load {}: {}", what, dlerror());
  return symbol;
}

MakeRegression& load_regression() {
  return *reinterpret_cast<MakeRegression*>(load_function(
      module_path(KVTRIE_REGRESSION_MODULE), "kvtrie_make_regression", false, "the trainer"));
}

const LinearAlgebra& load_linear_algebra(size_t threads) {
  return *reinterpret_cast<GetLinearAlgebra*>(load_function(module_path(KVTRIE_REGRESSION_MODULE),
                                                            "kvtrie_linear_algebra", false,
                                                            "the trainer"))(threads);
}

}  // namespace kvtrie
