#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "codec/entropy/side_streams.h"
#include "codec/half.h"

namespace kvtrie {

constexpr int8_t kCopyRow = -128;  // a row level: the row equals its reference row
constexpr int kUnitGain = 16;
constexpr int kUnitWeight = 8;

// A channel's mean counts steps of an eighth to a quarter of the channel's scale.
constexpr float mean_step(int level) { return power_of_two((level >> 2) - 2); }

// The numbers that predict one plane of one block (spec, "Prediction").
struct PlaneModel {
  // By channel.
  std::vector<int16_t> means;
  std::vector<int8_t> levels;
  std::vector<int8_t> previous_gains;
  std::vector<int8_t> reference_gains;
  // By row.
  std::vector<int8_t> row_levels;
  std::vector<int8_t> previous_weights;
  std::vector<int8_t> reference_weights;
};

// For each row of a block, how far back its reference row lies. 0 stands for the first row's lack
// of one.
using Distances = std::vector<uint16_t>;

// Rows from `first_copy` on may be copies.
void read_row_levels(StreamReader& in, size_t rows, size_t first_copy, std::vector<int8_t>& levels);

void write_plane_model(const PlaneModel& model, StreamWriter& out);
void read_plane_model(StreamReader& in, size_t rows, size_t width, PlaneModel& model);

void write_distances(const Distances& distances, StreamWriter& out);
void read_distances(StreamReader& in, size_t rows, Distances& distances);

}  // namespace kvtrie
