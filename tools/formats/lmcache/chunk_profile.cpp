#include "tools/formats/lmcache/chunk_profile.h"

#include "codec/kernels/targets.h"

namespace kvtrie {

std::optional<uint32_t> ChunkProfile::part_for(const SectionKind& kind, bool is_lossy,
                                               int level) const {
  if (!is_lossy) return profile().predictor_for(kind, level);
  const std::vector<uint32_t> bases = profile().bases_for(kind);
  return bases.empty() ? std::nullopt : std::optional(bases.front());
}

const Predictor& ChunkProfile::predictor(size_t part) const {
  const std::scoped_lock lock(mutex_);
  if (!predictors_[part]) {
    predictors_[part] = read_predictor(file_.predictor_bytes(part), parts()[part].kind.widths,
                                       run_serially, default_kernels().matrix.prefers_bytes);
  }
  return *predictors_[part];
}

const LoadedBasis& ChunkProfile::basis(size_t part) const {
  const std::scoped_lock lock(mutex_);
  if (!bases_[part]) {
    bases_[part] = std::make_unique<const LoadedBasis>(read_basis(
        file_.predictor_bytes(part), parts()[part].kind.widths, layout_of(parts()[part].role)));
  }
  return *bases_[part];
}

std::vector<UsualKeys> ChunkProfile::usual_keys(size_t part) const {
  std::vector<UsualKeys> layers((parts()[part].kind.widths.size() + 1) / 2);
  if (parts()[part].role == PredictorRole::kExact) {
    const Predictor& planes = predictor(part);
    for (size_t layer = 0; layer < layers.size(); ++layer)
      layers[layer] = {.frame = &planes[2 * layer].frame, .means = planes[2 * layer].means};
    return layers;
  }
  for (const BasisPlane& plane : basis(part).planes) {
    if (plane.index % 2 == 0)
      layers[plane.index / 2] = {.frame = &plane.frame, .means = plane.means};
  }
  return layers;
}

void ChunkProfile::prepare(bool is_lossy, int level) const {
  bool has_any = false;
  for (const StoredPredictor& part : parts()) {
    const std::optional<uint32_t> index = part_for(part.kind, is_lossy, level);
    if (!index) continue;
    has_any = true;
    if (is_lossy) {
      basis(*index).byte_matrices(default_kernels().transform);
      basis(*index).band_tables();
    } else {
      predictor(*index);
    }
  }
  if (!has_any)
    fail(ErrorKind::kInvalidArgument, "the profile was not trained for the {} codec",
         is_lossy ? "lossy" : "exact");
}

}  // namespace kvtrie
