#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace kvtrie {

// These write a value as messages show it: "1.50 MB", "3 sessions", and "'a', 'b' and 3 more".
std::string human_size(uint64_t bytes);
std::string counted(uint64_t count, std::string_view noun);
std::string list_names(const std::vector<std::string>& names);

}  // namespace kvtrie
