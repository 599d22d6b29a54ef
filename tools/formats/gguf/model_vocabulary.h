#pragma once

#include "tools/formats/gguf/gguf_model.h"
#include "tools/formats/text/vocabulary.h"

namespace kvtrie {

// These throw if the tokenizer is malformed. `model` is what `read_gguf` made of the file.
Vocabulary gguf_vocabulary(const Source& file, const GgufModel& model);
Vocabulary hugging_face_vocabulary(std::string_view tokenizer_json);

// Reads the vocabulary of a GGUF file, or of a folder with a tokenizer.json. Returns nothing if the
// model has none that can be read.
std::optional<Vocabulary> read_vocabulary(const std::filesystem::path& path,
                                          const GgufModel& model);

}  // namespace kvtrie
