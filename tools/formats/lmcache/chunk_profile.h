#pragma once

#include <mutex>

#include "codec/lossy/basis.h"
#include "format/container/profile_file.h"
#include "tools/formats/lmcache/key_fit.h"

namespace kvtrie {

// This is a profile that lies outside any archive, with the parts of it that have been needed so
// far. Any number of threads may share it.
class ChunkProfile {
 public:
  explicit ChunkProfile(ProfileFile file)
      : file_(std::move(file)), predictors_(parts().size()), bases_(parts().size()) {}

  Digest id() const { return file_.id(); }
  const Profile& profile() const { return file_.profile(); }
  const std::vector<StoredPredictor>& parts() const { return profile().predictors; }

  // Returns the basis for all rows of such a section, or else its predictor at that level.
  std::optional<uint32_t> part_for(const SectionKind& kind, bool is_lossy, int level) const;
  // The part must have the role that each of these asks for.
  const Predictor& predictor(size_t part) const;
  const LoadedBasis& basis(size_t part) const;
  // Returns what a predictor or a basis knows of each layer's keys, which are its even planes.
  std::vector<UsualKeys> usual_keys(size_t part) const;

  // Loads the parts that decode chunks of this coding, so that the first chunk does not wait for
  // them. Throws if there are none.
  void prepare(bool is_lossy, int level) const;

 private:
  ProfileFile file_;
  mutable std::mutex mutex_;
  mutable std::vector<std::optional<Predictor>> predictors_;
  mutable std::vector<std::unique_ptr<const LoadedBasis>> bases_;
};

}  // namespace kvtrie
