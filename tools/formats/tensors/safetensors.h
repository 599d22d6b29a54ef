#pragma once

#include "tools/formats/tensors/tensor_file.h"

namespace kvtrie {

bool looks_like_safetensors(const Source& file);
// Lists the file's tensors. Throws kCorrupt, saying what is wrong with the file.
TensorFile read_safetensors(const Source& file);
// Writes all but the tensors' data, and fills in their offsets.
Sink& begin_safetensors(TensorFile& content, const OpenSink& open);

}  // namespace kvtrie
