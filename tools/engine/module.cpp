#include "tools/engine/module.h"

namespace kvtrie {

MakeRegression& load_regression() {
  return *reinterpret_cast<MakeRegression*>(load_function(
      module_path(KVTRIE_REGRESSION_MODULE), "kvtrie_make_regression", false, "the trainer"));
}

const LinearAlgebra& load_linear_algebra(size_t threads) {
  return *reinterpret_cast<GetLinearAlgebra*>(load_function(module_path(KVTRIE_REGRESSION_MODULE),
                                                            "kvtrie_linear_algebra", false,
                                                            "the trainer"))(threads);
}

}  // namespace kvtrie
