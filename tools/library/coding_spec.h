#pragma once

#include "format/trie/profile_store.h"
#include "tools/library/notices.h"

namespace kvtrie {

// What a user says of how rows are to be coded. All of it may be left out.
struct CodingSettings {
  std::optional<std::string> codec;
  std::optional<std::string> quality;
  // A quality is a target above the engine's noise floor. This is a bound on the whole mean KL
  // divergence, in nats.
  std::optional<float> max_kl;
  std::optional<int> level;
  std::optional<std::string> profile;  // The path of its file.
};

// Whether the layout has any rows of K and V.
inline bool has_rows(const CacheLayout& layout) {
  return layout.sections.size() > (layout.has_tokens ? 1 : 0);
}

// Returns the session's codec, with its quality or any level that matters to a user.
std::string describe_codec(const SessionInfo& info);

// A mean KL divergence in nats, and the part of it that is the engine's own noise.
struct Divergence {
  double mean_kl = 0;
  double floor_kl = 0;
};

// Returns the factor by which the next attempt should lower its aim, after one that passed the
// bound.
float finer_aim(const Divergence& found, double bound);

// Coding settings that have been checked, with their profile loaded.
class CodingSpec {
 public:
  CodingSpec() = default;
  // Throws if a setting is invalid, if the profile is another model's, or if the codec needs a
  // model that the runtime cannot run.
  CodingSpec(CodingSettings settings, const ModelIdentity& model, FileSystem& files,
             Runtime& runtime);

  bool any_given() const { return codec_ || settings_.level || settings_.profile; }
  const CodecTraits& codec() const { return traits(codec_.value_or(Codec::kExact)); }
  bool is_lossy() const { return codec().is_lossy; }
  // Whether the codec makes sessions so much smaller that their present sizes tell little.
  bool shrinks_rows() const { return !codec().keeps_exact_rows() || codec().decodes_with_model; }
  bool has_bound() const { return settings_.max_kl.has_value(); }
  // Returns the largest mean divergence that a measured session may have, on an engine of that
  // floor.
  double most_divergence(double floor_kl) const;
  // The options are valid for as long as this object, or a copy of it, lives.
  CodingOptions options() const;

  // These return the same settings with another profile, and with the exact codec.
  CodingSpec with_profile(std::shared_ptr<const ProfileFile> profile) const;
  CodingSpec as_exact() const;

  // Tells what the user gives up by choosing the codec.
  void tell_risk(const ModelIdentity& model, const Notices& notices) const;

  // Returns why the profile is not for such a cache, or nothing if it is or there is no profile.
  std::string misfit(const ModelIdentity& model, const CacheLayout& layout) const;
  // Returns the sentence that the profile is not for `owner`, for that reason.
  std::string describe_misfit(std::string_view owner, std::string_view why) const;
  // Returns whether the profile, or else the archive, which may be null, has bases for the model.
  // Throws if their noise floor is above the bound.
  bool has_bases(Archive* archive, const ModelIdentity& model) const;
  // These return the record of the profile that has those bases, and the whole profile, if there is
  // one.
  std::optional<Profile> find_bases(Archive* archive, const ModelIdentity& model) const;
  std::shared_ptr<const ProfileFile> load_bases(Archive* archive, const ModelIdentity& model) const;
  // Throws if the codec is lossy, and there are none. Call it before a long prefill.
  void check_bases(Archive* archive, const ModelIdentity& model, std::string_view name) const;

 private:
  bool will_do(const Profile& profile, const ModelIdentity& model) const;
  std::optional<Digest> stored_bases(Archive* archive, const ModelIdentity& model) const;

  CodingSettings settings_;
  std::optional<Codec> codec_;
  float max_kl_ = 0;
  std::shared_ptr<const ProfileFile> profile_;
};

}  // namespace kvtrie
