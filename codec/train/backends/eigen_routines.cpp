// This file is also compiled for AVX2, with Eigen in another namespace. So that no such code is
// shared with the rest of the program, it uses no containers of the standard library.

#include "codec/train/backends/eigen_routines.h"

#include <Eigen/Cholesky>
#include <Eigen/Eigenvalues>
#include <Eigen/QR>

namespace kvtrie {
namespace {

template <class Number>
using Matrix = Eigen::Matrix<Number, Eigen::Dynamic, Eigen::Dynamic>;

// Eigen stores by columns, so a matrix that is stored by rows is seen as its transpose.
template <class Number>
auto view(Number* first, size_t rows, size_t columns, size_t stride) {
  using Plain =
      std::conditional_t<std::is_const_v<Number>, const Matrix<std::remove_const_t<Number>>,
                         Matrix<std::remove_const_t<Number>>>;
  return Eigen::Map<Plain, Eigen::Unaligned, Eigen::OuterStride<>>(
      first, static_cast<Eigen::Index>(rows), static_cast<Eigen::Index>(columns),
      Eigen::OuterStride<>(static_cast<Eigen::Index>(stride)));
}

// Calls `use` with the transpose of a matrix of that many rows and columns.
template <class Use>
void with_transpose(MatrixPart<const float> part, size_t height, size_t width, const Use& use) {
  if (part.transposed) return use(view(part.first, height, width, part.stride).transpose());
  use(view(part.first, width, height, part.stride));
}

void multiply(ProductSize size, MatrixPart<const float> a, MatrixPart<const float> b,
              MatrixPart<float> to, bool add) {
  auto result = view(to.first, size.columns, size.rows, to.stride);
  if (!add) result.setZero();
  with_transpose(b, size.depth, size.columns, [&](const auto& left) {
    with_transpose(a, size.rows, size.depth,
                   [&](const auto& right) { result.noalias() += left * right; });
  });
}

void add_transposed_product(ProductSize size, double factor, MatrixPart<const double> a,
                            MatrixPart<const double> b, MatrixPart<double> to) {
  view(to.first, size.rows, size.columns, to.stride).noalias() +=
      factor * view(a.first, size.depth, size.rows, a.stride).transpose() *
      view(b.first, size.depth, size.columns, b.stride);
}

void orthonormalise(float* rows, size_t count, size_t size) {
  auto columns = view(rows, size, count, size);
  const Eigen::HouseholderQR<Matrix<float>> factors(columns);
  columns = factors.householderQ() * Matrix<float>::Identity(columns.rows(), columns.cols());
}

bool diagonalise(float* matrix, size_t size, float* values) {
  auto square = view(matrix, size, size, size);
  const Eigen::SelfAdjointEigenSolver<Matrix<float>> solver(square);
  square = solver.eigenvectors().rowwise().reverse();
  view(values, size, 1, size) = solver.eigenvalues().reverse();
  return solver.info() == Eigen::Success;
}

bool factorise(double* matrix, size_t size) {
  Eigen::Ref<Matrix<double>> square = view(matrix, size, size, size);
  return Eigen::LLT<Eigen::Ref<Matrix<double>>>(square).info() == Eigen::Success;
}

// With the order of rows and columns reversed, the inverse of the transposed Cholesky factor is the
// Cholesky factor of the inverse.
bool inverse_root(double* matrix, size_t size) {
  auto square = view(matrix, size, size, size);
  Matrix<double> factor = square.reverse();
  if (!factorise(factor.data(), size)) return false;
  Matrix<double> inverse = Matrix<double>::Identity(factor.rows(), factor.cols());
  factor.triangularView<Eigen::Lower>().solveInPlace(inverse);
  square = inverse.transpose().reverse();
  return true;
}

}  // namespace

EigenRoutines KVTRIE_ROUTINES() {
  return {.multiply = multiply,
          .add_transposed_product = add_transposed_product,
          .orthonormalise = orthonormalise,
          .diagonalise = diagonalise,
          .factorise = factorise,
          .inverse_root = inverse_root};
}

}  // namespace kvtrie
