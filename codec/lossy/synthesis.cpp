#include "codec/lossy/synthesis.h"

#include <numeric>

namespace kvtrie {
namespace {

// In a quick block, a coefficient of one step becomes this feature, so nearly all fit in a byte.
constexpr float kFeatureOfStep = 10;
constexpr size_t kFetchedRows = 2;

}  // namespace

void Synthesis::begin(const LoadedBasis& basis, size_t rows, bool is_quick) {
  basis_ = &basis;
  byte_matrices_ = is_quick ? &basis.byte_matrices(kernels_.transform) : nullptr;
  wiring_ = Wiring(basis);
  rows_.clear();
  scales_.clear();
  matrix_ = SIZE_MAX;
  feature_stride_ = odd_stride<int16_t>((wiring_.slots + 1) * kTile);
  features_ = feature_store_.take(rows * feature_stride_);
}

void Synthesis::add_row(std::span<const float> coefficients, int8_t step_level) {
  const float* const values = coefficients.data();
  float scale =
      power_of_two(feature_exponent(kernels_.loops.dot(values, values, coefficients.size())));
  if (byte_matrices_ != nullptr)
    scale = std::min(scale, kFeatureOfStep / size_of_level(step_level));
  kernels_.coefficients.to_features(values, wiring_.coefficient_slots.data(),
                                    coefficients.size() / kTile, scale,
                                    &features_[rows_.size() * feature_stride_]);
  rows_.push_back(coefficients);
  scales_.push_back(scale);
}

void Synthesis::join() {
  longest_first_.resize(wiring_.residual_tiles.empty() ? 0 : rows_.size());
  std::iota(longest_first_.begin(), longest_first_.end(), 0);
  std::ranges::sort(longest_first_, std::greater(), [&](size_t r) { return rows_[r].size(); });
  for (size_t m = wiring_.matrices.size(); m-- > 0;) {
    const size_t position = wiring_.matrices[m].first_position;
    const size_t first = std::max<size_t>(position, wiring_.place_tiles) - position;
    if (first >= basis_->matrices[m].outputs) continue;
    load_inputs(m);
    apply_matrix(
        first, basis_->matrices[m].outputs, feature_stride_,
        [&](size_t output) {
          return wiring_.joined_slots[position + output - wiring_.place_tiles] * kTile;
        },
        [&](const int32_t* sums, const SumTargets& targets, size_t /*input*/) {
          kernels_.transform.sums_to_features(sums, targets, features_.data());
        });
  }
}

void Synthesis::load_inputs(size_t matrix) {
  matrix_ = matrix;
  const BasisMatrix& own = basis_->matrices[matrix];
  const MatrixWiring& wires = wiring_.matrices[matrix];
  const size_t byte_stride = odd_stride<int8_t>(own.inputs * kTile);
  const size_t word_stride = odd_stride<int16_t>(own.inputs * kTile);
  const std::span<int16_t> words = word_store_.take(rows_.size() * word_stride);
  const std::span<int8_t> bytes = byte_store_.take(rows_.size() * byte_stride);
  inputs_.clear();
  for (size_t r = 0; r < rows_.size(); ++r) {
    const int16_t* const features = &features_[r * feature_stride_ + wires.first_slot * kTile];
    const size_t tiles = own.joined + wires.tiles_within(rows_[r].size() / kTile);
    // The rows are far apart, and short, so the CPU would not foresee them.
    for (size_t at = 0; at < tiles * kTile && r + kFetchedRows < rows_.size(); at += 2 * kTile)
      __builtin_prefetch(features + kFetchedRows * feature_stride_ + at);
    const FeatureSplit split =
        byte_matrices_ != nullptr
            ? kernels_.transform.split_features(features, tiles, &bytes[r * byte_stride])
            : FeatureSplit{.fine_tiles = tiles, .total = 0};
    std::copy_n(features, split.fine_tiles * kTile, &words[r * word_stride]);
    inputs_.push_back(
        {.row = r, .tiles = tiles, .fine_tiles = split.fine_tiles, .byte_total = split.total});
  }
  form_gangs(words, bytes);
}

void Synthesis::form_gangs(std::span<int16_t> words, std::span<int8_t> bytes) {
  const auto words_of = [&](const Input& input) {
    return &words[input.row * (words.size() / rows_.size())];
  };
  const auto bytes_of = [&](const Input& input) {
    return &bytes[input.row * (bytes.size() / rows_.size())];
  };
  // A fine tile takes twice as long.
  std::ranges::sort(inputs_, std::greater(),
                    [](const Input& input) { return input.tiles + 2 * input.fine_tiles; });
  gangs_.clear();
  for (size_t first = 0; first < inputs_.size(); first += kGangRows) {
    const auto members =
        std::span(inputs_).subspan(first, std::min(kGangRows, inputs_.size() - first));
    size_t fine_end = 0;
    size_t begin = SIZE_MAX;
    size_t end = 0;
    for (const Input& input : members) {
      fine_end = std::max(fine_end, input.fine_tiles);
      if (input.fine_tiles == input.tiles) continue;
      begin = std::min(begin, input.fine_tiles);
      end = std::max(end, input.tiles);
    }
    begin = std::min(begin, end);
    for (const Input& input : members) {
      const auto clear = [](auto* row, size_t from, size_t to) {
        if (from < to) std::fill(row + from * kTile, row + to * kTile, 0);
      };
      clear(words_of(input), input.fine_tiles, fine_end);
      clear(bytes_of(input), begin, input.fine_tiles);
      clear(bytes_of(input), input.tiles, end);
    }
    gangs_.push_back({.fine_tiles = fine_end, .first_byte_tile = begin, .byte_tiles = end - begin});
  }
  // The last row stands in for those that its gang lacks, and for the gang after it.
  const size_t count = whole_gangs(inputs_.size()) + kGangRows;
  word_rows_.resize(count);
  byte_rows_.resize(count);
  byte_totals_.resize(count);
  sum_scales_.resize(count);
  for (size_t i = 0; i < count; ++i) {
    const Input& input = inputs_[std::min(i, inputs_.size() - 1)];
    word_rows_[i] = words_of(input);
    byte_rows_[i] = bytes_of(input);
    byte_totals_[i] = input.byte_total;
    sum_scales_[i] = power_of_two(-kWeightBits) / scales_[input.row];
  }
}

template <class Offset, class Take>
void Synthesis::apply_matrix(size_t first, size_t end, size_t stride, const Offset& offset_of,
                             const Take& take) {
  const BasisMatrix& matrix = basis_->matrices[matrix_];
  row_offsets_.clear();
  for (const Input& input : inputs_) row_offsets_.push_back(input.row * stride);
  alignas(64) std::array<int32_t, kGangRows * kRowSums> sums{};
  for (size_t output = first; output < end; output += kOutputsAtOnce) {
    SumTargets targets{.tiles = std::min(kOutputsAtOnce, end - output)};
    for (size_t i = 0; i < targets.tiles; ++i) targets.tile_offsets[i] = offset_of(output + i);
    const size_t next = output + targets.tiles;
    for (size_t g = 0, at = 0; g < gangs_.size(); ++g, at += kGangRows) {
      const Gang gang = gangs_[g];
      if (gang.byte_tiles != 0) {
        const ByteMatrix& rounded = (*byte_matrices_)[matrix_];
        const auto weights = [&](size_t from) {
          return matrix.tiles_at(rounded.weights, gang.first_byte_tile, from);
        };
        kernels_.matrix.multiply_bytes(
            {.rows = &byte_rows_[at],
             .first_tile = gang.first_byte_tile,
             .tiles = gang.byte_tiles,
             .outputs = targets.tiles,
             .weights = weights(output),
             .upcoming = upcoming_part(weights(next), gang.byte_tiles, g)},
            &byte_totals_[at], &rounded.multipliers[output * kTile], sums.data());
      } else {
        sums.fill(0);
      }
      if (gang.fine_tiles != 0) {
        const auto weights = [&](size_t from) { return matrix.tiles_at(matrix.weights, 0, from); };
        kernels_.matrix.add_words({.rows = &word_rows_[at],
                                   .first_tile = 0,
                                   .tiles = gang.fine_tiles,
                                   .outputs = targets.tiles,
                                   .weights = weights(output),
                                   .upcoming = upcoming_part(weights(next), gang.fine_tiles, g)},
                                  sums.data());
      }
      targets.rows = std::min(kGangRows, inputs_.size() - at);
      targets.row_offsets = &row_offsets_[at];
      take(sums.data(), targets, at);
    }
  }
}

void Synthesis::multiply(size_t first, size_t tiles, float* values) {
  auto wires =
      std::ranges::upper_bound(wiring_.matrices, first, {}, &MatrixWiring::first_position) - 1;
  for (size_t tile = first; tile < first + tiles; ++wires) {
    const auto m = static_cast<size_t>(wires - wiring_.matrices.begin());
    if (m != matrix_) load_inputs(m);
    const size_t end =
        std::min<size_t>(first + tiles, wires->first_position + basis_->matrices[m].outputs);
    apply_matrix(
        tile - wires->first_position, end - wires->first_position, tiles * kTile,
        [&](size_t output) { return (wires->first_position + output - first) * kTile; },
        [&](const int32_t* sums, const SumTargets& targets, size_t input) {
          kernels_.transform.sums_to_values(sums, targets, &sum_scales_[input], values);
        });
    tile = end;
  }
}

void Synthesis::add_residual(size_t first, size_t tiles, float* values) const {
  if (longest_first_.empty()) return;
  const auto residual = std::span(wiring_.residual_tiles).subspan(first, tiles);
  const size_t earliest = std::ranges::min(residual) * kTile;
  for (const size_t r : longest_first_) {
    const std::span<const float> row = rows_[r];
    if (earliest >= row.size()) break;
    for (size_t t = 0; t < tiles; ++t) {
      if (const size_t at = residual[t] * kTile; at < row.size())
        kernels_.transform.add(values + (r * tiles + t) * kTile, &row[at], kTile);
    }
  }
}

}  // namespace kvtrie
