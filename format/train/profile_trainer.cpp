#include "format/train/profile_trainer.h"

#include <algorithm>

#include "format/trie/section_path.h"
#include "format/trie/section_source.h"

namespace kvtrie {

SectionTrainer* ProfileTrainer::trainer_for(const Section& section) {
  if (section.rows == 0 || !SectionTrainer::can_train(section.plane_shapes())) return nullptr;
  std::vector<TrainedPlane> planes;
  planes.reserve(section.planes.size());
  for (const Plane& plane : section.planes)
    planes.push_back({.width = plane.shape.width(), .is_key = plane.role == PlaneRole::kKey});
  SectionTrainer& trainer =
      trainers_
          .try_emplace(SectionKind::of(section), planes, hints_, make_, runtime_.pool.threads())
          .first->second;
  return trainer.rows() < most_rows_ ? &trainer : nullptr;
}

void ProfileTrainer::add(const Source& file, const CacheLayout& layout, Rotation rotation) {
  for (const Section& section : layout.sections) {
    const SectionSource source(file, section);
    for (uint32_t row = 0; row < section.rows; row += source.rows_to_grid(row)) {
      SectionTrainer* const trainer = trainer_for(section);
      if (trainer == nullptr) break;
      const BlockShape shape{.planes = source.shapes(), .rows = source.rows_to_grid(row)};
      runtime_.workers.run(1, [&](size_t, Workspace& space) {
        trainer->add(shape, source.gather(shape, 0, row, space), source.position_of(row),
                     rotation != Rotation::kOff);
      });
      runtime_.progress.advance(shape.size_bytes());
    }
  }
}

void ProfileTrainer::add(Archive& archive, const Session& session, Rotation rotation) {
  for (size_t s = 0; s < session.spans.size(); ++s) {
    const Section& section = session.layout.sections[s];
    const std::vector<PlaneShape> shapes = section.plane_shapes();
    for (const Piece& piece : pieces_of(archive, session.spans[s])) {
      SectionTrainer* const trainer = trainer_for(section);
      if (trainer == nullptr) break;
      const BandShape all{.shape = {.planes = shapes, .rows = piece.count}};
      runtime_.progress.advance(all.shape.size_bytes());
      // A near-copy has nothing new to teach, and a lossy row is not the model's.
      if (piece.segment->coding.has_base() || piece.segment->coding.lossy ||
          whole_segments_.contains(piece.id))
        continue;
      if (piece.count == piece.segment->rows) whole_segments_.insert(piece.id);
      const auto segment = open_segment(archive, *piece.segment, shapes);
      runtime_.workers.run(1, [&](size_t, Workspace& space) {
        trainer->add(all.shape, SegmentDecoder(archive, *segment, space).rows_for(all, piece.first),
                     section.first_position + piece.row, rotation != Rotation::kOff);
      });
    }
  }
}

SectionTrainer* ProfileTrainer::find(const SectionKind& kind) {
  const auto found = trainers_.find(kind);
  return found != trainers_.end() && found->second.rows() != 0 ? &found->second : nullptr;
}

const SectionTrainer& ProfileTrainer::fullest() const {
  if (trainers_.empty()) {
    fail(ErrorKind::kUnsupported,
         "there are no rows of K and V that a profile could predict: a recurrent state has none, "
         "and "
         "a row must be a multiple of {} values, up to {}",
         kTile, kMaxPredictedWidth);
  }
  return std::ranges::max_element(trainers_, {},
                                  [](const auto& pair) { return pair.second.rows(); })
      ->second;
}

size_t ProfileTrainer::rows() const { return fullest().rows(); }
size_t ProfileTrainer::ample_rows() const { return fullest().ample_rows(); }

uint64_t ProfileTrainer::work() const {
  uint64_t planes = 0;
  for (const auto& [kind, trainer] : trainers_)
    planes += trainer.rows() >= trainer.least_rows() ? kind.widths.size() : 0;
  return planes;
}

ProfileFile ProfileTrainer::fit(const ModelIdentity& identity) {
  if (work() == 0) {
    fail(ErrorKind::kInvalidArgument,
         "there are only {} different tokens to train on; this model needs at least {}, and does "
         "best with {} or more; lossy rows do not count",
         rows(), fullest().least_rows(), ample_rows());
  }
  ProfileFile file(identity, rows());
  for (auto& [kind, trainer] : trainers_) {
    if (trainer.rows() < trainer.least_rows()) continue;
    for (Tier& tier : trainer.fit([&] { runtime_.progress.advance(1, WorkUnit::kPlanes); }))
      file.add(kind, tier.level, std::move(tier.predictor));
  }
  return file;
}

}  // namespace kvtrie
