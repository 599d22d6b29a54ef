#pragma once

#include <array>
#include <optional>
#include <vector>

#include "codec/element_type.h"
#include "tools/formats/gguf/weight_types.h"
#include "tools/formats/parsing/source_cursor.h"

namespace kvtrie {

// This file parses the sections that llama.cpp writes for a context's memory (spec/interchange.md).

constexpr uint32_t kLlamaSequenceMagic = 0x67677371;  // "ggsq"
constexpr uint32_t kLlamaContextMagic = 0x6767736e;   // "ggsn"
constexpr uint32_t kLlamaBlobMagic = 0xaf143cd8;      // a sequence's state in memory

struct TensorRecord {
  ElementType type = ElementType::kF32;
  uint64_t row_bytes = 0;
  uint64_t offset = 0;  // of the data
  bool typed = true;    // whether the record names its type
};

// A run is consecutive cells that hold consecutive positions of one sequence.
struct PositionRun {
  int32_t sequence = 0;
  uint32_t first_position = 0;
  uint32_t first_cell = 0;
  uint32_t count = 0;
};

// These are the sizes of the Hadamard transforms of K and V, or 0 for none.
using RotationSizes = std::array<uint32_t, 2>;

// A group is the cells and tensors of one stream, or of a recurrent section.
struct CellGroup {
  uint32_t cells = 0;
  uint64_t cells_offset = 0;
  uint32_t cell_words = 0;        // 0 if cells differ in size
  std::vector<PositionRun> runs;  // by sequence, then position
  bool values_transposed = false;
  uint32_t layers = 0;
  std::optional<RotationSizes> rotation;  // where the version records it
  std::vector<TensorRecord> keys;         // for a recurrent section, all its records
  std::vector<TensorRecord> values;       // empty for MLA
};

// Returns the sizes of the transforms that llama.cpp applies, unless it is told not to.
RotationSizes usual_rotation(const CellGroup& group, uint32_t kv_heads);

struct LlamaSection {
  bool recurrent = false;
  uint32_t streams = 0;           // 0 if the field is absent
  uint32_t extra_words = 0;       // in each cell: x and y, and then the token
  std::vector<CellGroup> groups;  // empty streams have none
  uint64_t end = 0;
};

using LlamaBody = std::vector<LlamaSection>;

struct BodyDialect {
  uint32_t version = 0;        // as a sequence file's: 2, 3 or 4
  bool whole_context = false;  // cells may belong to any sequences
};

struct BodyReading {
  LlamaBody body;
  uint64_t end = 0;
  bool is_whole =
      false;  // it stops at the cursor's end or at a trailer; else it is the longest found
  std::string problem;  // what stopped the reading that got furthest
};

// Nothing in the bytes says which sections follow, or which fields they have. This tries the
// variants from the cursor's offset on, and keeps the one that accounts for everything.
BodyReading read_llama_body(SourceCursor& in, BodyDialect dialect);

constexpr uint32_t kCheckpointTrailer = 0x504b4353;  // "SCKP"
constexpr uint32_t kDraftTrailer = 0x54464453;       // "SDFT"

}  // namespace kvtrie
