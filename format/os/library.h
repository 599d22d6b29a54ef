#pragma once

#include <filesystem>
#include <string_view>

namespace kvtrie {

// Loads the shared library `module`, and returns its function of that name. The library is never
// unloaded, as it may keep threads and static state. With `shares_symbols`, libraries that are
// loaded later can use its symbols. Throws kUnsupported, naming `what`, if either is missing.
void* load_function(const std::filesystem::path& module, const char* function, bool shares_symbols,
                    std::string_view what);

// Returns the function of that name from any library that the caller can already see, or null. A
// module compiles library.cpp itself, so that the libraries which only it links are searched too.
void* find_loaded_function(const char* function);

}  // namespace kvtrie
