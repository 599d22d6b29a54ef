#pragma once

#include <functional>
#include <memory>

#include "format/records/profile.h"

namespace kvtrie {

// This is a profile with its predictors' bytes, as `train` writes it to a .kvp file.
class ProfileFile {
 public:
  ProfileFile(ModelIdentity identity, uint64_t rows);
  // Reads a .kvp file. Throws, naming the file, unless all of it is sound.
  static ProfileFile read(const File& file);

  void add(SectionKind kind, uint8_t level, Bytes predictor,
           PredictorRole role = PredictorRole::kExact);
  // Adds all of the other profile's parts that have this role.
  void add_all(const ProfileFile& other, PredictorRole role);
  // Returns a profile with only the parts that are `wanted`. It shares their bytes.
  ProfileFile only(const std::function<bool(const StoredPredictor&)>& wanted) const;
  void set_calibration(std::vector<Calibration> points);
  // Writes the .kvp file, and returns its size in bytes.
  uint64_t write(Sink& file) const;

  const Profile& profile() const { return profile_; }
  Digest id() const { return id_; }
  ByteView predictor_bytes(size_t index) const { return *bytes_[index]; }

 private:
  Profile profile_;
  Digest id_;
  std::vector<std::shared_ptr<const Bytes>> bytes_;
};

bool has_profile_magic(const Source& file);

}  // namespace kvtrie
