#include <dlfcn.h>

#include "format/os/internal.h"
#include "format/os/posix/system_calls.h"

namespace kvtrie {

std::filesystem::path own_binary() {
  static const char kAnchor = 0;
  Dl_info info{};
  return std::filesystem::canonical(dladdr(&kAnchor, &info) != 0 ? info.dli_fname : own_program());
}

}  // namespace kvtrie
