#pragma once

#include "tools/cli/engine_run.h"
#include "tools/formats/llama/slot_conversion.h"
#include "tools/formats/tensor_export.h"

namespace kvtrie {

// The flags that say what file `unpack` makes of a session.
class UnpackFlags {
 public:
  void declare(Options& options);
  // Reads the model and the sample, if they are given.
  void load(Context& context);

  void write(Archive& archive, SessionReader& reader, const Session& session, const OpenSink& open,
             Context& context);
  bool converts() const;

 private:
  void recompute(Archive& archive, const std::string& name, const OpenSink& open, Context& context);
  void convert(SessionReader& reader, const Session& session, const OpenSink& open,
               Context& context) const;

  EngineRun run_;
  SlotConversion conversion_;
  std::optional<TensorFormat> format_;
  std::optional<std::string> sample_;
};

}  // namespace kvtrie
