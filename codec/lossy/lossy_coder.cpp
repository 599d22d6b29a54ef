#include "codec/lossy/lossy_coder.h"

#include <numeric>

#include "codec/float_environment.h"

namespace kvtrie {
namespace {

// A plane goes through the steps between weighted and stored values in strips of about this many
// channels, which stay in the second cache, and in parts of this many rows, which stay in the
// first.
constexpr size_t kUsualStripChannels = 256;
constexpr size_t kPartRows = 4 * kGangRows;

size_t strip_channels(const BasisPlane& plane, ElementType type) {
  const size_t least = std::lcm(std::lcm(size_t{plane.head}, plane.frame.period()),
                                is_quantised(type) ? kGroupValues : 1);
  size_t channels = std::max(kUsualStripChannels / least, size_t{1}) * least;
  while (plane.width() % channels != 0) channels -= least;
  return channels;
}

float largest_in(PlaneShape plane, const uint8_t* row) {
  const auto largest = [&]<class Bits>(Bits mask, size_t stride) {
    Bits bits = 0;
    for (size_t at = 0; at < plane.row_bytes; at += stride)
      bits = std::max(bits, static_cast<Bits>(load<Bits>(row + at) & mask));
    return bits;
  };
  if (plane.type == ElementType::kF32) return std::bit_cast<float>(largest(INT32_MAX, 4));
  if (plane.type == ElementType::kQ8)
    return 127 * widen(Half::kF16, largest(int16_t{INT16_MAX}, traits(plane.type).unit_bytes));
  return widen(plane.type == ElementType::kF16 ? Half::kF16 : Half::kBf16,
               largest(int16_t{INT16_MAX}, 2));
}

}  // namespace

void LossyCoder::multiply_heads(HeadProduct product, size_t channels) const {
  for (size_t first = 0; first < channels; first += product.head) {
    kernels_.matrix.multiply_head(product);
    product.rows += product.head;
    product.products += product.head;
    product.matrix += product.head * product.head;
  }
}

void LossyCoder::load(const BlockShape& shape, ByteView content, const LossyAids& aids) {
  const LoadedBasis& basis = *aids.basis;
  const std::vector<AlignedVector<float>>& shapes = basis.inverse_shapes();
  float* weighted = analysis_.begin(basis, shape.rows);
  natural_.begin_block(shape, basis.planes, aids.origin, aids.base);
  for (size_t p = 0; p < basis.planes.size(); ++p) {
    const BasisPlane& plane = basis.planes[p];
    const size_t channels = strip_channels(plane, shape.planes[plane.index].type);
    const std::span<float> natural = natural_rows_.take(kPartRows * channels);
    for (size_t channel = 0; channel < plane.width(); channel += channels, weighted += channels) {
      for (size_t first = 0; first < shape.rows; first += kPartRows) {
        const size_t count = std::min(kPartRows, shape.rows - first);
        natural_.read(content, p,
                      {.first = first,
                       .count = count,
                       .values = natural.data(),
                       .stride = channels,
                       .first_channel = channel,
                       .channels = channels});
        std::ranges::fill(natural.first(whole_gangs(count) * channels).subspan(count * channels),
                          0);
        multiply_heads({.rows = natural.data(),
                        .stride = channels,
                        .products = weighted + first * analysis_.stride(),
                        .product_stride = analysis_.stride(),
                        .count = whole_gangs(count),
                        .matrix = &shapes[p][channel * plane.head],
                        .head = plane.head},
                       channels);
      }
    }
  }
  analysis_.load();
}

const Analysis& LossyCoder::analyse(const BlockShape& shape, ByteView content,
                                    const LossyAids& aids, size_t tiles) {
  const Basis& basis = *aids.basis;
  load(shape, content, aids);
  std::vector<uint32_t> depths(shape.rows + 1);
  std::fill_n(depths.begin(), shape.rows, basis.depth_for(tiles));
  analysis_.deepen(depths);
  analysis_.find_residual(synthesis_, {});
  return analysis_;
}

ByteView LossyCoder::encode(const BlockShape& shape, ByteView content, const LossyAids& aids,
                            Fineness fineness) {
  const DefaultFloatEnvironment environment;
  load(shape, content, aids);
  quantiser_.quantise(*aids.basis, analysis_, synthesis_, fineness, rows_);
  const ByteView coded = stream_.write(*aids.basis, rows_);
  if (!survives_damage([&] { stream_.read(*aids.basis, coded, shape.rows, read_back_); }) ||
      read_back_ != rows_) {
    fail(ErrorKind::kCorrupt,
         "a new block did not decode to its codes, so nothing was stored; test this machine's "
         "memory");
  }
  return coded;
}

void LossyCoder::decode(const BlockShape& shape, ByteView coded, ByteSpan content,
                        const LossyAids& aids) {
  stream_.read(*aids.basis, coded, shape.rows, read_back_);
  decode_last(shape, content, aids);
}

void LossyCoder::decode_last(const BlockShape& shape, ByteSpan content, const LossyAids& aids) {
  const DefaultFloatEnvironment environment;
  const LoadedBasis& basis = *aids.basis;
  decoded_.clear(read_back_.codes.size());
  const size_t count = read_back_.rows.size();
  synthesis_.begin(basis, count, read_back_.is_quick);
  for (const int16_t* codes = read_back_.codes.data(); const QuantisedRow& row : read_back_.rows) {
    decoded_.add(row, read_back_.gains, codes);
    synthesis_.add_row(decoded_.row(decoded_.rows() - 1), row.level);
    codes += row.width();
  }
  synthesis_.join();
  natural_.begin_block(shape, basis.planes, aids.origin, aids.base);
  for (size_t p = 0, place = 0; p < basis.planes.size(); ++p) {
    const BasisPlane& plane = basis.planes[p];
    const size_t channels = strip_channels(plane, shape.planes[plane.index].type);
    const std::span<float> weighted = weighted_.take(whole_gangs(count) * channels);
    std::ranges::fill(weighted.subspan(count * channels), 0);
    float* const natural = natural_rows_.take(kPartRows * channels).data();
    means_.resize(channels);
    for (size_t channel = 0; channel < plane.width(); channel += channels, place += channels) {
      synthesis_.multiply(place / kTile, channels / kTile, weighted.data());
      synthesis_.add_residual(place / kTile, channels / kTile, weighted.data());
      for (size_t first = 0; first < count; first += kPartRows) {
        const size_t part = std::min(kPartRows, count - first);
        multiply_heads({.rows = &weighted[first * channels],
                        .stride = channels,
                        .products = natural,
                        .product_stride = channels,
                        .count = whole_gangs(part),
                        .matrix = &plane.shapes[channel * plane.head],
                        .head = plane.head},
                       channels);
        const size_t skipped = first == 0 ? 1 : 0;  // the row of the mean
        if (first == 0)
          std::transform(natural, natural + channels, &plane.means[channel], means_.begin(),
                         std::plus());
        natural_.write(p,
                       {.first = first + skipped - 1,
                        .count = part - skipped,
                        .values = natural + skipped * channels,
                        .stride = channels,
                        .first_channel = channel,
                        .channels = channels},
                       means_.data(), content);
      }
    }
  }
}

ByteView LossyCoder::shorten(const LoadedBasis& basis, ByteView coded, size_t rows, size_t kept) {
  stream_.read(basis, coded, rows, rows_);
  rows_.keep_first(kept);
  return stream_.write(basis, rows_);
}

std::vector<float> largest_values(const BlockShape& shape, ByteView content) {
  std::vector<float> largest;
  const uint8_t* row = content.data();
  for (const PlaneShape plane : shape.planes) {
    for (size_t r = 0; r < shape.rows; ++r, row += plane.row_bytes)
      largest.push_back(largest_in(plane, row));
  }
  return largest;
}

std::vector<bool> ordinary_rows(const BlockShape& shape, ByteView content, const Basis& basis) {
  const std::vector<float> largest = largest_values(shape, content);
  std::vector<bool> ordinary(shape.rows);
  for (size_t r = 0; r < shape.rows; ++r) {
    const auto of = [&](const BasisPlane& plane) { return largest[plane.index * shape.rows + r]; };
    ordinary[r] =
        std::ranges::all_of(basis.planes,
                            [&](const BasisPlane& plane) { return of(plane) <= plane.limit; }) &&
        std::ranges::any_of(basis.planes, [&](const BasisPlane& plane) { return of(plane) != 0; });
  }
  return ordinary;
}

}  // namespace kvtrie
