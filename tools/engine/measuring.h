#pragma once

#include "tools/engine/fidelity.h"
#include "tools/engine/model_runner.h"

namespace kvtrie {

// How a session is to be judged.
struct Judging {
  const Source* original = nullptr;  // Without it, the reference is a fresh prefill.
  std::optional<std::string> text;   // Without it, the model writes a continuation itself.
};

// Compares the model's predictions after the session with those after the reference. Throws if the
// model cannot continue the session.
Fidelity measure_session(ModelRunner& run, Archive& archive, const std::string& name,
                         const Judging& judging);

// Returns the measure by which new lossy sessions are kept within their setting.
IngestPolicy::Measure measuring_with(ModelRunner& run);

}  // namespace kvtrie
