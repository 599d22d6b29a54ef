#pragma once

#include <string_view>
#include <vector>

#include "format/records/features.h"

namespace kvtrie {

// Returns the manual's names for an archive's features, each of which keeps release 1.0 out.
inline std::vector<std::string_view> names_of(Features features) {
  constexpr std::array<std::string_view, 5> kNames{"FP8", "freed space", "wide bases",
                                                   "states that are coded by head", "quick blocks"};
  static_assert(kKnownFeatures == (1U << kNames.size()) - 1);
  std::vector<std::string_view> names;
  for (size_t bit = 0; bit < kNames.size(); ++bit) {
    if ((features >> bit & 1) != 0) names.push_back(kNames[bit]);
  }
  return names;
}

}  // namespace kvtrie
