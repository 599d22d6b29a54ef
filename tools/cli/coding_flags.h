#pragma once

#include "format/profile_store.h"
#include "tools/cli/command.h"

namespace kvtrie {

// The flags that say how rows are coded.
class CodingFlags {
 public:
  void declare(Options& options);
  // Reads the profile, if one is given, and throws if it is of another model than this.
  void load(Context& context, const ModelIdentity& model);

  bool any_given() const { return codec_given_ || level_ || path_; }
  CodingOptions options() const;

  // Why the profile is not for such a cache; empty if it is, or if none is given.
  std::string misfit(const ModelIdentity& model, const CacheLayout& layout) const;
  // Throws, naming `owner`, if that cache has rows and the profile is not for it.
  void check_fit(const ModelIdentity& model, const CacheLayout& layout,
                 std::string_view owner) const;
  [[noreturn]] void refuse(std::string_view owner, std::string_view why) const;

 private:
  bool codec_given_ = false;
  std::optional<int> level_;
  std::optional<std::string> path_;
  std::optional<ProfileFile> profile_;
};

}  // namespace kvtrie
