#pragma once

#include <optional>
#include <vector>

#include "format/records/chunk.h"
#include "format/records/model_identity.h"

namespace kvtrie {

// What a predictor needs a section to be like. Element types play no part.
struct SectionKind {
  std::vector<uint32_t> widths;
  bool sliding = false;

  static SectionKind of(const Section& section);
  // The index's key for the profile that this kind uses, for one model or for any.
  Digest choice_key(const ModelIdentity* identity) const;
  std::string describe() const;
  auto operator<=>(const SectionKind&) const = default;
};

// The lossy codec's bases are stored as the exact codec's predictors are.
enum class PredictorRole : uint8_t { kExact, kBasis, kRefinement };

struct StoredPredictor {
  SectionKind kind;
  PredictorRole role = PredictorRole::kExact;
  uint8_t level = 0;  // the lowest that uses it, if it is for the exact codec
  std::vector<Chunk> chunks;
};

// The mean KL divergence, in nats, that a level of the lossy codec's step should give.
struct Calibration {
  int8_t step_level = 0;
  float kl = 0;
};

// A model's fitted predictors (spec, "Profiles"). Its id is the digest of its payload.
struct Profile {
  ModelIdentity identity;
  uint64_t rows = 0;  // that it was fitted on
  std::vector<StoredPredictor> predictors;
  std::vector<Calibration> calibration;  // in both, each is above the last

  bool serves(const ModelIdentity& model) const {
    return !identity.is_known() || !model.is_known() || identity.is_same_model(model);
  }
  // The index of the one for such a section at that level.
  std::optional<uint32_t> predictor_for(const SectionKind& kind, int level) const;
  // The indices of the bases for such a section, the one for all rows first. Empty if it has none.
  std::vector<uint32_t> bases_for(const SectionKind& kind) const;
  // Whether it has a predictor for some section at that level.
  bool fits(const CacheLayout& layout, int level) const;
};

// The level that should give this divergence. There must be some points.
int step_level_for(std::span<const Calibration> points, double kl);

Bytes encode_profile(const Profile& profile);
Profile decode_profile(ByteView payload);

}  // namespace kvtrie
