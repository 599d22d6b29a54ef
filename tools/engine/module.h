#pragma once

#include <filesystem>

#include "codec/train/linear_algebra.h"
#include "codec/train/regression.h"
#include "format/os/module_path.h"

namespace kvtrie {

// Modules are loaded on first use, and never unloaded: their libraries keep threads and static
// state. Throws, naming `what`, if the module or its function is missing.
void* load_function(const std::filesystem::path& module, const char* function, bool shares_symbols,
                    std::string_view what);

// Before the engine is loaded, so that each has its own BLAS.
MakeRegression& load_regression();
const LinearAlgebra& load_linear_algebra(size_t threads);

}  // namespace kvtrie
