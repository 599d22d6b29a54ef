#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "codec/model/weights.h"
#include "format/os/file.h"

namespace kvtrie {

// These are llama.cpp's flags that override a model's RoPE. One that is not above 0 is not given.
struct RopeOverrides {
  std::optional<std::string> scaling;
  float freq_base = 0;
  float freq_scale = 0;
};

// Opens a GGUF model for the portable pass (spec/model.md). It reads only the header, and throws,
// saying why, unless the pass can run the model.
std::unique_ptr<const ModelWeights> open_gguf_weights(const std::filesystem::path& path,
                                                      const RopeOverrides& rope = {},
                                                      FileSystem& system = local_file_system());

[[noreturn]] void refuse_to_run(const std::filesystem::path& model, std::string_view why);

}  // namespace kvtrie
