#pragma once

// gguf/ reads models without linking llama.cpp: to tell which model made a cache, to refuse one
// that cannot have, and to supply the weights of the portable forward pass.
//
//   gguf_model.h    reads the settings and the list of tensors from a GGUF file's header;
//   model_folder.h  puts a Hugging Face or mlx folder's config.json into the same form;
//   fingerprint.h   hashes a model's settings and weights into its **fingerprint**;
//   model_vocabulary.h  reads the text of its tokens;
//   cache_bounds.h  derives the shapes that the model's cache can have;
//   model_fit.h     compares a cache with those, and words any **misfit**;
//   gguf_weights.h  reads the weights for codec/model, in the types of weight_types.h.
//
// Sessions store the fingerprint, so spec/interchange.md fixes how it is computed. A new name,
// licence, tokenizer or chat template in a GGUF file does not change it. A shape can rule a model
// out, but never proves that it made the cache.

#include <map>
#include <string>
#include <vector>

#include "format/hash/digest.h"
#include "format/os/file.h"
#include "tools/formats/gguf/cache_bounds.h"

namespace kvtrie {

struct GgufTensor {
  uint64_t columns = 0;
  uint64_t rows = 0;  // 0 if it has more than two dimensions
  uint32_t type = 0;  // ggml's id
  uint64_t offset = 0;
};

// This is what kvtrie needs from a GGUF file's header. It links no llama.cpp.
struct GgufModel {
  std::string architecture;
  bool is_folder = false;  // of Hugging Face files, which no engine here runs
  std::string name;        // may be empty
  uint64_t vocabulary = 0;
  // These are the kind of its tokenizer, and where the lists of its tokens and of their types
  // begin. An offset is 0 if there is no such list.
  std::string tokenizer;
  uint64_t tokens_offset = 0;
  uint64_t token_types_offset = 0;
  std::string rope_scaling;  // may be empty
  // Each is a way in which the model may divide its RoPE's angles, by pair.
  std::vector<std::vector<float>> rope_factors;
  uint32_t files = 1;  // into which the model is split
  // These are the settings' integers, floats' bits and short lists of them, by key without the
  // architecture's prefix.
  std::map<std::string, std::vector<uint64_t>, std::less<>> numbers;
  std::map<std::string, GgufTensor, std::less<>> tensors;  // those in this file
  // This is the digest of the settings that affect the cache, and of the tensors' names, shapes and
  // types.
  Digest header_digest;
  uint64_t data_offset = 0;
  // A folder's settings do not all have GGUF keys, so its bounds are found as it is read.
  CacheBounds folder_bounds;

  // Returns the largest value under the key.
  uint64_t number(std::string_view key, uint64_t otherwise = 0) const;
  // Returns the float under the key, if it is above 0.
  float real(std::string_view key, float otherwise) const;
};

// Reads the file's header. Throws if the file is no GGUF.
GgufModel read_gguf(const Source& file);

// Returns the paths of a model's files, given the first.
std::vector<std::filesystem::path> gguf_files(const std::filesystem::path& first, uint32_t count);

}  // namespace kvtrie
