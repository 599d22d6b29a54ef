#include "format/train/lossy_trainer.h"

#include <algorithm>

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

// Returns the layout of a block of these rows, and makes room for it.
Section block_layout(std::span<const PlaneShape> shapes, uint32_t rows, Bytes& content) {
  Section part{.rows = rows, .order = cells_in_order(rows)};
  uint64_t offset = 0;
  for (const PlaneShape shape : shapes)
    part.planes.push_back(
        {.shape = shape,
         .offset = std::exchange(offset, offset + uint64_t{rows} * shape.row_bytes)});
  content.resize(offset);
  return part;
}

// A wide basis allows larger blocks, but the trainer's sample is the better for small ones.
uint32_t block_rows(std::span<const PlaneShape> shapes) {
  return lossy_grid(shapes, BasisLayout::kSquare);
}

// A model's settings count the heads. Failing that, a head is as wide as the period of its RoPE.
std::vector<uint32_t> head_sizes(SectionTrainer& exact) {
  const uint32_t count = exact.hints().kv_heads;
  std::vector<uint32_t> heads;
  for (const TrainedPlane& plane : exact.planes()) {
    heads.push_back(count != 0 && plane.width % count == 0
                        ? plane.width / count
                        : static_cast<uint32_t>(exact.frames().front().period()));
  }
  return heads;
}

}  // namespace

void LossyTrainer::add_passage(Archive& archive, Session session, Rotation rotation, uint32_t first,
                               uint32_t end, std::vector<bool> has_digits) {
  passages_.push_back({.archive = &archive,
                       .session = std::move(session),
                       .rotated = rotation != Rotation::kOff,
                       .first = first,
                       .end = end,
                       .has_digits = std::move(has_digits)});
}

SectionTrainer* LossyTrainer::frames_for(const Section& section) {
  return can_be_lossy(section) ? exact_.find(SectionKind::of(section)) : nullptr;
}

void LossyTrainer::add_probe(const Source& file, const CacheLayout& layout,
                             std::span<PlaneGradient> gradients) {
  for (const Section& section : layout.sections) {
    const SectionKind kind = SectionKind::of(section);
    SectionTrainer* const exact = frames_for(section);
    if (exact == nullptr) continue;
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

std::map<SectionKind, BasisTrainer>& LossyTrainer::study() {
  for (const Passage& passage : passages_) {
    for (const Section& section : passage.session.layout.sections) {
      SectionTrainer* const exact = frames_for(section);
      const bool has_old_rows =
          !section.sliding || section.rows > BasisTrainer::kFirstOldAge + kSinkRows;
      if (exact != nullptr && has_old_rows)
        trainers_.try_emplace(SectionKind::of(section), exact->planes(), exact->frames(),
                              head_sizes(*exact), algebra_);
    }
  }
  for (auto& pair : trainers_) {
    pair.second.study([&](const Visit& visit) { pass_over(pair.first, true, visit); },
                      [&](const Visit& visit) { pass_over(pair.first, false, visit); });
  }
  return trainers_;
}

std::vector<float> LossyTrainer::likeness(const Source& file, const Section& section,
                                          Rotation rotation) {
  const std::vector<PlaneShape> shapes = section.plane_shapes();
  std::vector<float> all;
  Bytes content;
  for (uint32_t row = 0; row < section.rows; row = static_cast<uint32_t>(all.size())) {
    const Section part =
        block_layout(shapes, std::min(block_rows(shapes), section.rows - row), content);
    for (size_t p = 0; p < shapes.size(); ++p) {
      gather_rows(file, section, section.planes[p], row,
                  std::span(content).subspan(part.planes[p].offset,
                                             size_t{part.rows} * shapes[p].row_bytes));
    }
    std::ranges::copy(trainers_.at(SectionKind::of(section))
                          .likeness({.shape = {.planes = shapes, .rows = part.rows},
                                     .content = content,
                                     .origin = {.position = section.first_position + row,
                                                .rotated = rotation != Rotation::kOff}}),
                      std::back_inserter(all));
  }
  return all;
}

// Later sections of the same kind are those of checkpoints, which mostly repeat the first.
void LossyTrainer::pass_over(const SectionKind& kind, bool only_sinks, const Visit& visit) {
  Bytes content;
  for (Passage& passage : passages_) {
    const std::vector<Section>& sections = passage.session.layout.sections;
    const auto section = std::ranges::find_if(sections, [&](const Section& one) {
      return SectionKind::of(one) == kind && can_be_lossy(one);
    });
    if (section == sections.end()) continue;
    SessionReader reader(*passage.archive, runtime_);
    const std::vector<PlaneShape> shapes = section->plane_shapes();
    const uint32_t grid = block_rows(shapes);
    const uint32_t start = section->first_position;
    // A window has only its last rows, and those are all worth having.
    const uint32_t end = std::min(only_sinks         ? 1
                                  : section->sliding ? UINT32_MAX
                                                     : passage.end,
                                  start + section->rows);
    for (uint32_t position = std::max(start, only_sinks ? 0 : std::max(kSinkRows, passage.first));
         position < end;) {
      const Section part =
          block_layout(shapes, std::min(grid - position % grid, end - position), content);
      MemorySink sink(content);
      reader.read_rows(passage.session, static_cast<size_t>(section - sections.begin()),
                       position - start, part, sink);
      runtime_.progress.check_cancelled();
      visit({.shape = {.planes = shapes, .rows = part.rows},
             .content = content,
             .origin = {.position = position, .rotated = passage.rotated},
             .probes = passage.probes[kind],
             .has_digits = &passage.has_digits});
      position += part.rows;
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
    bool refines = false;
    for (Bytes& basis : pair.second.fit(
             [&](const auto& visit) { pass_over(pair.first, false, visit); }, unit, on_step))
      profile.add(pair.first, 0, std::move(basis),
                  role_of(pair.second.layout(), std::exchange(refines, true)));
  }
  trainers_.clear();
}

}  // namespace kvtrie
