#pragma once

#include "tools/formats/tensors/tensor_file.h"

namespace kvtrie {

// The HDF5 library runs in a process of its own (hdf5_main.cpp), since it is not made for hostile
// files, and a Python process may have another version of it. It only says where datasets lie.

bool looks_like_hdf5(const Source& file);
// Those of its datasets that lie in it whole and unfiltered. Throws kCorrupt, saying why not.
TensorFile read_hdf5(const Source& file);
// Writes all but the tensors' data, and fills in their offsets. The metadata become attributes.
Sink& begin_hdf5(TensorFile& content, const OpenSink& open);

}  // namespace kvtrie
