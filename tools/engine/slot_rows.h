#pragma once

#include "tools/engine/row_agreement.h"
#include "tools/formats/llama/llama_state.h"

namespace kvtrie {

// This is a slot file in memory whose rows are set from floats. It has a section of attention, and
// perhaps a second for a sliding window. Planes are counted through both, in the order of the file.
class SlotRows {
 public:
  // Lays out a file for the tokens in the dialect of `sample`, whose K and V must be of f32, f16 or
  // bf16. Its rows are all zero. A window's section has only the last `window_cells` tokens.
  SlotRows(const LlamaState& sample, std::span<const Token> tokens,
           uint32_t window_cells = UINT32_MAX);

  // Sets the rows from `position` on, which every section must have. A value is rounded to the
  // nearest finite one of its type.
  void set(uint32_t position, const FloatPlanes& planes);
  // Copies all of this file's rows from a longer one that has the same sample and whole windows.
  void copy_from(const SlotRows& longer);
  ByteView file() const { return file_; }

 private:
  void add_section(const LlamaSection& like, std::span<const Token> tokens, uint32_t cells);

  Bytes file_;
  std::vector<Section> sections_;
};

// Returns the last `count` rows of each plane of a slot file that has no recurrent state.
FloatPlanes last_rows_of(ByteView file, uint32_t count);

}  // namespace kvtrie
