#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "codec/kernels/matrix.h"

namespace kvtrie {

// This is the scalar twin of the FloatTile in float_tile-inl.h. No value may be a NaN.
struct ScalarTile {
  std::array<float, kTile> values;

  template <class Value>
  static ScalarTile of_values(const Value& value) {
    ScalarTile tile{};
    for (size_t i = 0; i < kTile; ++i) tile.values[i] = value(i);
    return tile;
  }

  static ScalarTile all(float value) {
    return of_values([&](size_t) { return value; });
  }
  template <class Number>
  static ScalarTile load(const Number* numbers) {
    return of_values([&](size_t i) { return static_cast<float>(numbers[i]); });
  }
  void store(float* to) const { std::ranges::copy(values, to); }
  // After 1.5 * 2^23 has been added to a value, these bits are its nearest integer.
  void store_low_bits(int16_t* numbers) const {
    for (size_t i = 0; i < kTile; ++i)
      numbers[i] = static_cast<int16_t>(std::bit_cast<uint32_t>(values[i]));
  }

  ScalarTile operator+(const ScalarTile& other) const {
    return of_values([&](size_t i) { return values[i] + other.values[i]; });
  }
  ScalarTile operator-(const ScalarTile& other) const {
    return of_values([&](size_t i) { return values[i] - other.values[i]; });
  }
  ScalarTile operator*(const ScalarTile& other) const {
    return of_values([&](size_t i) { return values[i] * other.values[i]; });
  }
  ScalarTile bounded(float limit) const {
    return of_values([&](size_t i) { return std::clamp(values[i], -limit, limit); });
  }
  // Keeps a value where that of `tested` is larger in size than `least`, and has 0 elsewhere.
  ScalarTile where_larger(const ScalarTile& tested, float least) const {
    return of_values([&](size_t i) { return std::fabs(tested.values[i]) > least ? values[i] : 0; });
  }
  float total() const {
    const auto four = [&](size_t i) {
      return (values[i] + values[i + 8]) + (values[i + 4] + values[i + 12]);
    };
    return (four(0) + four(2)) + (four(1) + four(3));
  }
};

}  // namespace kvtrie
