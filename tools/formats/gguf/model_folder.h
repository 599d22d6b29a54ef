#pragma once

#include "tools/formats/gguf/gguf_model.h"

namespace kvtrie {

// Reads the config.json of a Hugging Face or mlx model, and puts its settings under a GGUF's keys.
// Throws if the folder has none.
GgufModel read_model_config(const std::filesystem::path& folder);

// Returns the folder's safetensors files, or else PyTorch's, which are hashed and never unpickled.
// Throws if there are none.
std::vector<std::filesystem::path> weight_files_in(const std::filesystem::path& folder);

}  // namespace kvtrie
