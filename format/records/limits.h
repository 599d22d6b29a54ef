#pragma once

#include <cstddef>
#include <cstdint>

namespace kvtrie {

// These are the spec's "Limits". Each is far above what users bring, and low enough that a hostile
// archive costs little time and memory.
constexpr uint64_t kMaxSourceBytes = uint64_t{1} << 46;
constexpr uint64_t kDefaultSessionLimitBytes = uint64_t{1} << 40;  // a reader's policy, not a rule
constexpr size_t kMaxNameBytes = 4096;
constexpr size_t kMaxLabels = 256;
constexpr size_t kMaxLabelBytes = 4096;
constexpr uint32_t kMaxRows = 1U << 24;
constexpr uint32_t kMaxRowBytes = 1U << 20;
constexpr size_t kMaxSections = 1024;
constexpr size_t kMaxSectionPlanes = 2048;
constexpr size_t kMaxExtents = size_t{1} << 16;  // planes, tables and arrays of one session
constexpr size_t kMaxCellRuns = size_t{1} << 20;
constexpr size_t kMaxChunks = size_t{1} << 20;
constexpr size_t kMaxSegmentsInSection = size_t{1} << 16;
constexpr uint32_t kMaxTableWords = 16;
constexpr size_t kMaxBlockBytes = size_t{8} << 20;
constexpr size_t kMaxSessionBodyBytes = size_t{32} << 20;
constexpr uint32_t kMaxPayloadBytes = 40U << 20;
constexpr size_t kMaxPredictors = 64;  // of a profile
constexpr size_t kMaxPredictorChunks = 240;

// These are coding levels, which the user chooses. Level 1 predicts nothing, 2 uses no profile, and
// from 3 on a profile says what each does.
constexpr int kDefaultLevel = 6;
constexpr int kHighestLevel = 9;

// The writer keeps the lossy codec's step level within this distance of 0.
constexpr int kMostStepLevel = 64;

}  // namespace kvtrie
