#pragma once

#include <cstdint>
#include <string_view>

namespace kvtrie {

// This tells what parsing a JSON text would take, so that a hostile one can be left unparsed.
struct JsonShape {
  // Copying JSON recurses, so this is false for nesting far deeper than any real text has.
  bool is_shallow = true;
  uint64_t values = 1;  // It has at most this many.
  // Objects that keep their keys in order compare each with all those before it.
  uint64_t key_comparisons = 0;
};

// Takes one pass and hardly any memory, whether or not the text is JSON.
JsonShape shape_of(std::string_view text);

}  // namespace kvtrie
