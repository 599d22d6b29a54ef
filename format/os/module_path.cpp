#include "format/os/module_path.h"

#include "format/os/internal.h"

namespace kvtrie {

std::filesystem::path module_path(const char* name) {
  static const std::filesystem::path kFolder = own_binary().parent_path();
  std::error_code ignored;
  for (const char* folder : {"lib/kvtrie", "../lib/kvtrie"}) {
    if (std::filesystem::exists(kFolder / folder / name, ignored)) return kFolder / folder / name;
  }
  return kFolder / "../lib" / name;
}

}  // namespace kvtrie
