#include "tools/formats/parsing/json_shape.h"

#include <vector>

namespace kvtrie {

JsonShape shape_of(std::string_view text) {
  constexpr size_t kDeepestNesting = 256;
  JsonShape shape;
  std::vector<uint64_t> keys;  // Each open object or array has had this many so far.
  bool quoted = false;
  for (size_t i = 0; i < text.size() && shape.is_shallow; ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (quoted) continue;
    if (c == '[' || c == '{') keys.push_back(0);
    if ((c == ']' || c == '}') && !keys.empty()) keys.pop_back();
    if (c == ':' && !keys.empty()) shape.key_comparisons += keys.back()++;
    if (c == ',' || c == '[' || c == '{') ++shape.values;
    shape.is_shallow = keys.size() <= kDeepestNesting;
  }
  return shape;
}

}  // namespace kvtrie
