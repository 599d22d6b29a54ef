#include <algorithm>
#include <xtensor-blas/xlinalg.hpp>
#include <xtensor/containers/xtensor.hpp>

#include "codec/error.h"
#include "codec/train/backends/dense_algebra.h"

extern "C" void openblas_set_num_threads(int threads);

namespace kvtrie {
namespace {

template <class Number>
auto square_of(const std::vector<Number>& numbers, size_t size) {
  auto matrix = xt::xtensor<Number, 2, xt::layout_type::column_major>::from_shape({size, size});
  std::ranges::copy(numbers, matrix.data());
  return matrix;
}

class Blas final : public DenseAlgebra {
 public:
  void multiply(ProductSize size, MatrixPart<const float> a, MatrixPart<const float> b,
                MatrixPart<float> to, bool add) const override {
    const auto way = [](bool transposed) { return transposed ? cxxblas::Trans : cxxblas::NoTrans; };
    cxxblas::gemm<int>(cxxblas::RowMajor, way(a.transposed), way(b.transposed),
                       static_cast<int>(size.rows), static_cast<int>(size.columns),
                       static_cast<int>(size.depth), 1.0F, a.first, static_cast<int>(a.stride),
                       b.first, static_cast<int>(b.stride), add ? 1.0F : 0.0F, to.first,
                       static_cast<int>(to.stride));
  }

  void add_products(MatrixPart<const float> rows, size_t count, size_t size,
                    float* products) const override {
    cxxblas::syrk<int>(cxxblas::RowMajor, cxxblas::Upper, cxxblas::Trans, static_cast<int>(size),
                       static_cast<int>(count), 1.0F, rows.first, static_cast<int>(rows.stride),
                       1.0F, products, static_cast<int>(size));
  }

  void orthonormalise(std::vector<float>& rows, size_t size) const override {
    const size_t count = rows.size() / size;
    auto columns = xt::xtensor<float, 2, xt::layout_type::column_major>::from_shape({size, count});
    std::ranges::copy(rows, columns.data());
    auto reflections = xt::xtensor<float, 1, xt::layout_type::column_major>::from_shape({count});
    if (xt::lapack::geqrf(columns, reflections) != 0 ||
        xt::lapack::orgqr(columns, reflections) != 0)
      fail(ErrorKind::kUnsupported, "these rows cannot be fitted");
    std::copy_n(columns.data(), rows.size(), rows.data());
  }

  std::vector<float> diagonalise(std::vector<float>& matrix, size_t size) const override {
    auto vectors = square_of(matrix, size);
    auto values = xt::xtensor<float, 1, xt::layout_type::column_major>::from_shape({size});
    if (xt::lapack::syevd(vectors, 'V', 'L', values) != 0)
      fail(ErrorKind::kUnsupported, "these rows cannot be fitted");
    for (size_t i = 0; i < size; ++i)
      std::copy_n(&vectors(0, size - 1 - i), size, &matrix[i * size]);
    return {values.rbegin(), values.rend()};
  }

  std::vector<double> inverse_root(const std::vector<double>& matrix, size_t size) const override {
    // The lower factor by columns is the upper one by rows.
    const xt::xtensor<double, 2, xt::layout_type::column_major> factor =
        xt::linalg::cholesky(xt::linalg::inv(square_of(matrix, size)));
    return {factor.data(), factor.data() + factor.size()};
  }

  void add_transposed_product(ProductSize size, double factor, MatrixPart<const double> a,
                              MatrixPart<const double> b, MatrixPart<double> to) const override {
    cxxblas::gemm<int>(cxxblas::ColMajor, cxxblas::Trans, cxxblas::NoTrans,
                       static_cast<int>(size.rows), static_cast<int>(size.columns),
                       static_cast<int>(size.depth), factor, a.first, static_cast<int>(a.stride),
                       b.first, static_cast<int>(b.stride), 1.0, to.first,
                       static_cast<int>(to.stride));
  }

  bool factorise(double* matrix, size_t size) const override {
    return cxxlapack::potrf<int>('L', static_cast<int>(size), matrix, static_cast<int>(size)) == 0;
  }
};

}  // namespace

const DenseAlgebra& dense_algebra() {
  static const Blas kBlas;
  return kBlas;
}

}  // namespace kvtrie

const kvtrie::LinearAlgebra* kvtrie_linear_algebra(size_t threads) {
  openblas_set_num_threads(static_cast<int>(threads));
  return &kvtrie::dense_algebra();
}
