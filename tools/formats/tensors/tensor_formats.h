#pragma once

#include "tools/formats/import.h"
#include "tools/formats/tensors/tensor_file.h"

namespace kvtrie {

// Lays out a file that holds these tensors, as an import of the named format. Throws kCorrupt if
// they allow no valid layout.
Import import_tensors(const Source& file, const TensorFile& content, const char* format);

}  // namespace kvtrie
