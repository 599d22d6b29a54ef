#pragma once

#include "format/trie/profile_store.h"
#include "tools/cli/command.h"

namespace kvtrie {

// With a lossy session's quality, and a level that matters to its user.
std::string describe_codec(const SessionInfo& info);

// The flags that say how rows are coded.
class CodingFlags {
 public:
  void declare(Options& options);
  // Reads the profile, if one is given, and throws if it is of another model than this, or if the
  // codec needs a model that cannot be run.
  void load(Context& context, const ModelIdentity& model);

  bool any_given() const { return codec_ || level_ || path_; }
  Codec codec() const;
  bool is_lossy() const { return codec_ == Codec::kLossy; }
  // Tells what the user gives up by the codec.
  void warn_of_risk(Context& context, const ModelIdentity& model) const;
  // Whether the user gave a bound, and not a quality.
  bool has_bound() const { return max_kl_.has_value(); }
  CodingOptions options() const;

  // Why the profile is not for such a cache; empty if it is, or if none is given.
  std::string misfit(const ModelIdentity& model, const CacheLayout& layout) const;
  // Throws, naming `owner`, if that cache has rows and the profile is not for it.
  void check_fit(const ModelIdentity& model, const CacheLayout& layout,
                 std::string_view owner) const;
  // Before a long prefill: throws if the codec is lossy, and neither the profile nor the archive,
  // which may be null, has bases for this model.
  void check_bases(Archive* archive, const ModelIdentity& model, std::string_view name) const;
  [[noreturn]] void refuse(std::string_view owner, std::string_view why) const;

 private:
  std::optional<Codec> codec_;
  std::optional<float> quality_kl_;
  std::optional<float> max_kl_;
  std::optional<int> level_;
  std::optional<std::string> path_;
  std::optional<ProfileFile> profile_;
};

}  // namespace kvtrie
