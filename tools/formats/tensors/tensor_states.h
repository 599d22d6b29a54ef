#pragma once

// This serves the states in a safetensors file, which are those of its tensors that sum up the
// whole sequence (tensor_cache.h).

#include "codec/state/matrix_shape.h"
#include "format/session/session_reader.h"
#include "tools/formats/import.h"
#include "tools/formats/tensors/tensor_file.h"

namespace kvtrie {

// Returns the shape of a head's matrix in the largest recurrent state of the file, or nothing if
// there is none that the state codec takes. Such a state is f32, and batch x heads x rows x
// columns.
std::optional<MatrixShape> state_shape_in(const Source& file, const Import& import);

struct StoredStates {
  TensorFile content;                   // all metadata, and those tensors that are states
  std::map<std::string, Bytes> values;  // by the tensor's name
};

// Decodes the session's states, and no rows. The result is empty unless it is a safetensors file.
StoredStates read_stored_states(SessionReader& reader, const Session& session);

}  // namespace kvtrie
