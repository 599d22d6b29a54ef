#include "format/os/module_path.h"

#include <dlfcn.h>
#include <link.h>

namespace kvtrie {

std::filesystem::path module_path(const char* name) {
  static const std::filesystem::path kFolder = [] {
    static const char kAnchor = 0;
    Dl_info info{};
    link_map* map = nullptr;
    dladdr1(&kAnchor, &info, reinterpret_cast<void**>(&map), RTLD_DL_LINKMAP);
    const bool is_program = map == nullptr || *map->l_name == '\0';
    return std::filesystem::canonical(is_program ? "/proc/self/exe" : map->l_name).parent_path();
  }();
  std::error_code ignored;
  for (const char* folder : {"lib/kvtrie", "../lib/kvtrie"}) {
    if (std::filesystem::exists(kFolder / folder / name, ignored)) return kFolder / folder / name;
  }
  return kFolder / "../lib" / name;
}

}  // namespace kvtrie
