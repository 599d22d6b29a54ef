#include "codec/profile/profiled_encoder.h"

#include <cmath>

#include "codec/predict/fitting.h"
#include "codec/predict/level_fitter.h"
#include "codec/predict/plane_model.h"

namespace kvtrie {
namespace {

// With fewer rows, a block's own means and levels cost more than they save.
constexpr size_t kRowsForChannels = 48;

void fit_means(const PlanePredictor& predictor, const StripFrame& frame, size_t strip,
               const float* values, const float* predictions, SurpriseModel& model) {
  const size_t width = frame.strip_width();
  const auto slots = static_cast<float>(frame.slots());
  std::vector<float> sums(width);
  for (size_t at = 0; at < frame.strip_values(); at += width) {
    for (size_t i = 0; i < width; ++i) sums[i] += values[at + i] - predictions[at + i];
  }
  for (size_t i = 0, place = strip * width; i < width; ++i, ++place) {
    const float steps = sums[i] / slots / mean_step(predictor.levels[place]);
    // A scale is about six steps, and a mean within two of its standard errors is not worth a bit.
    if (steps * steps * slots > 144) model.means[place] = quantise<int8_t>(steps, -127, 127);
  }
}

}  // namespace

void ProfiledEncoder::predict(const PlaneValues& plane, size_t first_place, LayerHistory& history,
                              PlaneWork& work) {
  work.predictor = &history.next_plane(plane);
  StripFrame& frame = history.frame();
  work.model.means.assign(plane.width(), 0);
  work.patterns.resize(plane.rows() * plane.width());
  work.first_predictions.resize(work.patterns.size());
  work.surprises.resize(work.patterns.size());
  const size_t count = frame.strip_values();
  float* const values = values_.take(count).data();
  for (size_t strip = 0; strip < frame.strips(); ++strip) {
    uint16_t* const patterns = &work.patterns[strip * count];
    float* const first = &work.first_predictions[strip * count];
    float* const surprises = &work.surprises[strip * count];
    frame.gather(strip, patterns);
    frame.widen(frame.whole(strip), patterns, values);
    frame.to_natural(frame.whole(strip), values);
    history.predict(strip, first);
    history.remember(strip, values);
    if (plane.rows() >= kRowsForChannels)
      fit_means(*work.predictor, frame, strip, values, first, work.model);
    work.model.add_means(*work.predictor, frame, strip, first);
    for (size_t i = 0; i < count; ++i) surprises[i] = values[i] - first[i];
    search_.add_strip(first_place + strip * frame.strip_width(), frame.strip_width(), surprises);
  }
}

void ProfiledEncoder::code(StripFrame& frame, const Kernels& kernels, PlaneWork& work,
                           RangeEncoder& coder) {
  SurpriseModel& model = work.model;
  const size_t count = frame.strip_values();
  const size_t width = frame.strip_width();
  float* const predictions = predictions_.take(work.patterns.size()).data();
  float* const sizes = values_.take(work.patterns.size()).data();
  for (size_t strip = 0, at = 0; strip < frame.strips(); ++strip, at += count) {
    kernels.strip.mix(model.mix_of(references_, &work.first_predictions[at], &work.surprises[at]),
                      0, frame.shape(), predictions + at);
    frame.to_stored(frame.whole(strip), predictions + at);
    frame.widen(frame.whole(strip), &work.patterns[at], sizes + at);
    for (size_t i = at; i < at + count; ++i) sizes[i] = std::fabs(sizes[i] - predictions[i]);
  }

  const ResidualSizes residuals{.sizes = sizes, .rows = frame.slots(), .strip_width = width};
  model.level_changes.assign(model.means.size(), 0);
  model.levels(*work.predictor, frame, levels_);
  fit_row_levels(residuals, levels_, model.row_levels);
  if (frame.slots() >= kRowsForChannels) {
    std::vector<int32_t> best = levels_;
    fit_channel_levels(residuals, model.row_levels, best);
    for (size_t place = 0; place < best.size(); ++place) {
      const int32_t change = std::clamp(best[place] - levels_[place], -127, 127);
      // A level that is off by one costs a 25th of a bit in each row, if the rows can be believed.
      if (std::abs(change) > 1 || frame.slots() >= 4 * kRowsForChannels)
        model.level_changes[place] = static_cast<int8_t>(change);
    }
    model.levels(*work.predictor, frame, levels_);
    fit_row_levels(residuals, levels_, model.row_levels);
  }

  for (size_t strip = frame.strips(); strip-- > 0;) {
    for (size_t end = frame.slots(); end > 0;) {
      const size_t slot = (end - 1) / kBatchRows * kBatchRows;
      const size_t at = strip * count + slot * width;
      kernels.range.encode_row(
          frame.forecast({.strip = strip, .first_slot = slot, .slots = end - slot},
                         predictions + at, &levels_[strip * width], model.row_levels.data()),
          reinterpret_cast<const uint8_t*>(&work.patterns[at]), coder);
      end = slot;
    }
  }
}

void ProfiledEncoder::encode(std::span<const PlaneValues> planes, LayerHistory& history,
                             const Kernels& kernels, StreamWriter& streams, RangeEncoder& coder) {
  std::vector<size_t> widths;
  for (const PlaneValues& plane : planes) widths.push_back(plane.width());
  search_.reset(planes.front().rows(), widths, kernels);
  work_.resize(std::max(work_.size(), planes.size()));
  for (size_t p = 0, first_place = 0; p < planes.size(); first_place += widths[p++])
    predict(planes[p], first_place, history, work_[p]);
  references_ = search_.choose();
  write_references(references_, streams);
  for (size_t p = planes.size(); p-- > 0;) {
    search_.fit_weights(references_, p, work_[p].model);
    history.frame().set_plane(work_[p].predictor->frame, planes[p]);
    code(history.frame(), kernels, work_[p], coder);
  }
}

}  // namespace kvtrie
