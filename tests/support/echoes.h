#pragma once

#include "codec/block_shape.h"
#include "codec/profile/predictor.h"

namespace kvtrie::test {

// Rows that echo other rows, and a predictor for them. All is made with integers, so it is the same
// on any machine.

// SplitMix64, which unlike the standard's distributions is the same everywhere.
inline uint64_t next(uint64_t& state) {
  uint64_t value = state += 0x9e3779b97f4a7c15;
  value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
  value = (value ^ value >> 27) * 0x94d049bb133111eb;
  return value ^ value >> 31;
}

PlaneShape plane_of(ElementType type, uint32_t width);

// Flips the last range-coded bit of about one value in four.
void disturb(ElementType type, ByteSpan rows, uint64_t seed);

enum class Turning : uint8_t { kNone, kAdjacent, kHalves };

// With a Hadamard transform of the whole period.
Frame frame_of(uint16_t period, Turning turning);

// Expects each plane to be the one before. Its other weights are small, but not 0.
Predictor echo_predictor(size_t planes, uint32_t width, const Frame& frame);
Bytes stored_form(const Predictor& predictor);

}  // namespace kvtrie::test
