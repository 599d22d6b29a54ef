#pragma once

#include <string>
#include <string_view>

namespace kvtrie {

// Returns whether a session's name, whose parts are divided by /, means the same as a path on this
// system. On Windows a backslash or a colon would lead elsewhere, and some names are devices.
bool is_literal_path(std::string_view name);

// Returns the path, less kProgramSuffix, of this program, which was started by the name `program`.
std::string own_name(const std::string& program);

// This is what the name of a program's file ends with.
#ifdef _WIN32
constexpr std::string_view kProgramSuffix = ".exe";
#else
constexpr std::string_view kProgramSuffix;
#endif

}  // namespace kvtrie
