#include "format/train/lossy_trainer.h"

#include <algorithm>
#include <numeric>

#include "format/records/row_io.h"
#include "format/session/session_reader.h"
#include "format/trie/profile_store.h"

namespace kvtrie {
namespace {

// Returns the gradient of each of the section's planes, or nothing if a plane has none.
std::vector<PlaneGradient*> match_planes(const Source& file, const Section& section,
                                         std::span<PlaneGradient> gradients) {
  std::vector<PlaneGradient*> matched;
  for (const Plane& plane : section.planes) {
    Bytes row(plane.shape.row_bytes);
    gather_rows(file, section, plane, section.rows - 1, row);
    const auto found = std::ranges::find(gradients, row, &PlaneGradient::last_row);
    if (found == gradients.end() || found->width != plane.shape.width()) return {};
    found->last_row.clear();
    matched.push_back(&*found);
  }
  return matched;
}

}  // namespace

void LossyTrainer::add_passage(Session session, Rotation rotation) {
  passages_.push_back({.session = std::move(session), .rotated = rotation != Rotation::kOff});
}

void LossyTrainer::add_probe(const Source& file, const CacheLayout& layout,
                             std::span<PlaneGradient> gradients) {
  for (const Section& section : layout.sections) {
    const SectionKind kind = SectionKind::of(section);
    SectionTrainer* const exact = exact_.find(kind);
    if (exact == nullptr || !can_be_lossy(section) ||
        std::reduce(kind.widths.begin(), kind.widths.end()) > kMaxBasisWidth)
      continue;
    const std::vector<PlaneGradient*> matched = match_planes(file, section, gradients);
    if (matched.empty()) continue;
    std::vector<uint32_t> heads;
    std::vector<bool> transformed;
    for (size_t p = 0; p < matched.size(); ++p) {
      heads.push_back(matched[p]->head);
      transformed.push_back(passages_.back().rotated && is_quantised(section.planes[p].shape.type));
    }
    BasisTrainer& trainer =
        trainers_.try_emplace(kind, exact->planes(), exact->frames(), heads, algebra_)
            .first->second;
    passages_.back().probes[kind].push_back(trainer.add_probe(matched, transformed));
  }
}

void LossyTrainer::pass_over(const SectionKind& kind,
                             const std::function<void(const TrainingBlock&)>& visit) {
  SessionReader reader(scratch_, runtime_);
  Bytes content;
  for (Passage& passage : passages_) {
    const std::vector<Section>& sections = passage.session.layout.sections;
    for (size_t s = 0; s < sections.size(); ++s) {
      const Section& section = sections[s];
      if (SectionKind::of(section) != kind) continue;
      const std::vector<PlaneShape> shapes = section.plane_shapes();
      const uint32_t grid = lossy_grid(shapes);
      for (uint32_t row = kSinkRows - std::min(kSinkRows, section.first_position);
           row < section.rows;) {
        const uint32_t position = section.first_position + row;
        Section part{.rows = std::min(grid - position % grid, section.rows - row)};
        part.order = cells_in_order(part.rows);
        uint64_t offset = 0;
        for (const PlaneShape shape : shapes)
          part.planes.push_back(
              {.shape = shape,
               .offset = std::exchange(offset, offset + uint64_t{part.rows} * shape.row_bytes)});
        content.resize(offset);
        MemorySink sink(content);
        reader.read_rows(passage.session, s, row, part, sink);
        visit({.shape = {.planes = shapes, .rows = part.rows},
               .content = content,
               .origin = {.position = position, .rotated = passage.rotated},
               .probes = passage.probes[kind]});
        row += part.rows;
      }
    }
  }
}

uint64_t LossyTrainer::work() const {
  return BasisTrainer::kSteps *
         static_cast<uint64_t>(std::ranges::count_if(
             trainers_, [](const auto& pair) { return pair.second.can_fit(); }));
}

void LossyTrainer::fit(ProfileFile& profile, const std::function<void()>& on_step) {
  std::optional<double> unit;
  for (auto& pair : trainers_) {
    if (!pair.second.can_fit()) continue;
    PredictorRole role = PredictorRole::kBasis;
    for (Bytes& basis :
         pair.second.fit([&](const auto& visit) { pass_over(pair.first, visit); }, unit, on_step))
      profile.add(pair.first, 0, std::move(basis), std::exchange(role, PredictorRole::kRefinement));
  }
  trainers_.clear();
}

}  // namespace kvtrie
