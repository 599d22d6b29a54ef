#include "tools/engine/module.h"

namespace kvtrie {

// A build with no OpenBLAS has the trainer inside it.
#ifdef KVTRIE_REGRESSION_IS_MODULE
namespace {

template <class Function>
Function& trainer_function(const char* name) {
  return *reinterpret_cast<Function*>(
      load_function(module_path("libkvtrie_regression.so"), name, false, "the trainer"));
}

}  // namespace

MakeRegression& load_regression() {
  return trainer_function<MakeRegression>("kvtrie_make_regression");
}

const LinearAlgebra& load_linear_algebra(size_t threads) {
  return *trainer_function<GetLinearAlgebra>("kvtrie_linear_algebra")(threads);
}
#else
MakeRegression& load_regression() { return kvtrie_make_regression; }

const LinearAlgebra& load_linear_algebra(size_t threads) { return *kvtrie_linear_algebra(threads); }
#endif

}  // namespace kvtrie
