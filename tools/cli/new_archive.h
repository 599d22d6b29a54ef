#pragma once

#include "format/compact/recoding.h"
#include "tools/cli/flags/model_flags.h"

namespace kvtrie {

// For `copy`, `compact` and `repair`: a verified archive of just these sessions, which is to be
// published as `path`. If some are damaged, the error names them all.
std::unique_ptr<ArchiveWriter> build_archive(Archive& from, std::span<const SessionEntry> sessions,
                                             const std::string& path, Context& context,
                                             const Recoding* recoding = nullptr);

// Those of the sessions whose blocks keep rows of others, as the model that could cut them is not
// at hand.
std::vector<SessionInfo> uncut_sessions(Archive& archive, std::span<const SessionEntry> sessions,
                                        Context& context);
void warn_of_uncut(Archive& archive, Context& context);

// The archive that `copy` and `repair` write, and its flags.
class OutputArchive {
 public:
  void declare(Options& options);
  // Opens the archive to be read, and checks that the output may be written.
  Archive& open_source(const std::string& source, Context& context);
  // Builds it and gives it its name. Returns its size.
  uint64_t write(Archive& from, std::span<const SessionEntry> sessions, Context& context) const;
  const std::string& path() const { return path_; }

 private:
  std::string path_;
  bool force_ = false;
  ModelFlags model_;
};

}  // namespace kvtrie
