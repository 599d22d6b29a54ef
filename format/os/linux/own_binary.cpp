#include <dlfcn.h>
#include <link.h>

#include "format/os/internal.h"
#include "format/os/posix/system_calls.h"

namespace kvtrie {

std::filesystem::path own_binary() {
  static const char kAnchor = 0;
  Dl_info info{};
  link_map* map = nullptr;
  dladdr1(&kAnchor, &info, reinterpret_cast<void**>(&map), RTLD_DL_LINKMAP);
  const bool is_program = map == nullptr || *map->l_name == '\0';
  return std::filesystem::canonical(is_program ? own_program() : map->l_name);
}

}  // namespace kvtrie
