// The DenseAlgebra of a build with no OpenBLAS. It shares large products out among threads.

#include <algorithm>
#include <atomic>

#include "codec/error.h"
#include "codec/thread_pool.h"
#include "codec/train/backends/dense_algebra.h"
#include "codec/train/backends/eigen_routines.h"

namespace kvtrie {
namespace {

// A product of fewer multiply-adds takes about as long as starting a thread.
constexpr size_t kLeastSharedWork = size_t{1} << 23;
// A thread packs all of the second factor, which pays only with this many rows of the first.
constexpr size_t kBandRows = 256;

std::atomic<size_t> wanted_threads = 1;

EigenRoutines best_routines() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") != 0 && __builtin_cpu_supports("fma") != 0)
    return avx2_routines();
#endif
  return baseline_routines();
}

// Calls `work(first row, rows)` for bands that cover a product. The bands do not depend on the
// number of threads, and so neither does the result.
template <class Work>
void for_each_band(ProductSize size, const Work& work) {
  const bool is_large = size.rows * size.depth * size.columns >= kLeastSharedWork;
  ThreadPool(is_large ? wanted_threads.load() : 1)
      .run((size.rows + kBandRows - 1) / kBandRows, [&](size_t band, size_t /*thread*/) {
        work(band * kBandRows, std::min(kBandRows, size.rows - band * kBandRows));
      });
}

void check_fitted(bool has_succeeded) {
  if (!has_succeeded) fail(ErrorKind::kUnsupported, "these rows cannot be fitted");
}

class EigenAlgebra final : public DenseAlgebra {
 public:
  void multiply(ProductSize size, MatrixPart<const float> a, MatrixPart<const float> b,
                MatrixPart<float> to, bool add) const override {
    for_each_band(size, [&](size_t first, size_t rows) {
      MatrixPart<const float> band = a;
      band.first += first * (a.transposed ? 1 : a.stride);
      routines_.multiply({.rows = rows, .depth = size.depth, .columns = size.columns}, band, b,
                         {.first = to.first + first * to.stride, .stride = to.stride}, add);
    });
  }

  // Each band begins at the diagonal, so it also adds to a little of the lower triangle.
  void add_products(MatrixPart<const float> rows, size_t count, size_t size,
                    float* products) const override {
    for_each_band({.rows = size, .depth = count, .columns = size}, [&](size_t first, size_t band) {
      routines_.multiply({.rows = band, .depth = count, .columns = size - first},
                         {.first = rows.first + first, .stride = rows.stride, .transposed = true},
                         {.first = rows.first + first, .stride = rows.stride},
                         {.first = products + first * (size + 1), .stride = size}, true);
    });
  }

  void orthonormalise(std::vector<float>& rows, size_t size) const override {
    routines_.orthonormalise(rows.data(), rows.size() / size, size);
  }

  std::vector<float> diagonalise(std::vector<float>& matrix, size_t size) const override {
    std::vector<float> values(size);
    check_fitted(routines_.diagonalise(matrix.data(), size, values.data()));
    return values;
  }

  std::vector<double> inverse_root(const std::vector<double>& matrix, size_t size) const override {
    std::vector<double> root = matrix;
    check_fitted(routines_.inverse_root(root.data(), size));
    return root;
  }

  void add_transposed_product(ProductSize size, double factor, MatrixPart<const double> a,
                              MatrixPart<const double> b, MatrixPart<double> to) const override {
    for_each_band(size, [&](size_t first, size_t rows) {
      routines_.add_transposed_product({.rows = rows, .depth = size.depth, .columns = size.columns},
                                       factor,
                                       {.first = a.first + first * a.stride, .stride = a.stride}, b,
                                       {.first = to.first + first, .stride = to.stride});
    });
  }

  bool factorise(double* matrix, size_t size) const override {
    return routines_.factorise(matrix, size);
  }

 private:
  EigenRoutines routines_ = best_routines();
};

}  // namespace

const DenseAlgebra& dense_algebra() {
  static const EigenAlgebra kAlgebra;
  return kAlgebra;
}

}  // namespace kvtrie

const kvtrie::LinearAlgebra* kvtrie_linear_algebra(size_t threads) {
  kvtrie::wanted_threads = std::max<size_t>(threads, 1);
  return &kvtrie::dense_algebra();
}
