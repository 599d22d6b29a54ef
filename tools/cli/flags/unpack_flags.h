#pragma once

#include "tools/cli/flags/engine_flags.h"
#include "tools/cli/terminal/json.h"

namespace kvtrie {

// The flags that say what file `unpack` makes of a session.
class UnpackFlags {
 public:
  void declare(Options& options);
  // Reads the model and the sample, if they are given.
  void load(Context& context);

  void write(Archive& archive, SessionReader& reader, const Session& session, const OpenSink& open,
             Context& context);
  bool converts() const { return export_->converts(); }

 private:
  void recompute(Archive& archive, const std::string& name, const OpenSink& open, Context& context);

  EngineFlags engine_;
  ExportSettings settings_;
  std::optional<FileExport> export_;
};

}  // namespace kvtrie
