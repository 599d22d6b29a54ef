#include "tools/serve/llama/row_check.h"

#include <algorithm>
#include <cmath>

#include "format/codecs/lossy/lossy_rows.h"
#include "format/records/row_io.h"
#include "tools/engine/row_agreement.h"
#include "tools/formats/gguf/weight_types.h"

namespace kvtrie {
namespace {

// These are relative RMS errors (docs/serve.md, "Checks"). Rounding grows from layer to layer, so
// the first K is held to less than the mean of all planes.
constexpr double kMaxFirstError = 0.05;
constexpr double kMaxMeanError = 0.2;
// Rows of under 8 significant bits may be this much further off, as a small change moves whole
// steps.
constexpr double kCoarseFactor = 4;

Section first_rows_of(const Source& file) {
  const LlamaReading reading = read_llama_state(file);
  const CellGroup* const group = reading.state ? reading.state->first_attention() : nullptr;
  return group != nullptr ? section_of(*group) : Section();
}

std::vector<float> values_of(const Source& file, const Section& section, size_t index,
                             uint32_t rows) {
  const Plane& plane = section.planes[index];
  Bytes bytes(size_t{rows} * plane.shape.row_bytes);
  gather_rows(file, section, plane, 0, bytes);
  return widen(plane.shape.type, bytes);
}

}  // namespace

void check_first_rows(const Source& stored, bool is_lossy, const Source& fresh) {
  const Section old = first_rows_of(stored);
  const Section now = first_rows_of(fresh);
  if (old.plane_shapes() != now.plane_shapes())
    fail(ErrorKind::kModelMismatch, "the server's rows now have another shape");
  if (old.planes.empty() || old.first_position != 0 || now.first_position != 0) return;
  // Lossy rows may be far off where the model does not care, but their first few are exact.
  const uint32_t rows = std::min({old.rows, now.rows, is_lossy ? kSinkRows : UINT32_MAX});
  double first = 0;
  double mean = 0;
  bool has_coarse_rows = false;
  for (size_t p = 0; p < now.planes.size(); ++p) {
    const double error =
        relative_error(values_of(stored, old, p, rows), values_of(fresh, now, p, rows));
    if (p == 0) first = error;
    mean += error / static_cast<double>(now.planes.size());
    has_coarse_rows = has_coarse_rows || is_coarse(now.planes[p].shape.type);
  }
  const double factor = has_coarse_rows ? kCoarseFactor : 1;
  if (first <= factor * kMaxFirstError && mean <= factor * kMaxMeanError) return;
  fail(ErrorKind::kModelMismatch,
       "its first rows are {:.0f}% off those that the server computes, which so has other weights, "
       "RoPE flags or rotation",
       100 * std::max(first, mean));
}

}  // namespace kvtrie
