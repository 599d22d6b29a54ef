#include "tools/engine/engine.h"

#include <cstdlib>

#include "tools/engine/module.h"

namespace kvtrie {
namespace {

std::optional<std::filesystem::path> linked_module() {
  if (const char* const own = std::getenv("KVTRIE_ENGINE"); own != nullptr && *own != '\0')
    return std::string_view(own) != "none" ? std::optional(std::filesystem::absolute(own))
                                           : std::nullopt;
  const std::filesystem::path module = module_path("libkvtrie_llama.so");
  std::error_code ignored;
  return std::filesystem::exists(module, ignored) ? std::optional(module) : std::nullopt;
}

}  // namespace

bool has_linked_engine() { return linked_module().has_value(); }

std::unique_ptr<Engine> load_engine(const EngineOptions& options) {
  const std::optional<std::filesystem::path> module = linked_module();
  if (!module) fail(ErrorKind::kUnsupported, "this kvtrie was built without llama.cpp");
  void* const make = load_function(*module, "kvtrie_make_engine", true, "llama.cpp");
  return std::unique_ptr<Engine>(reinterpret_cast<MakeEngine*>(make)(options));
}

}  // namespace kvtrie
