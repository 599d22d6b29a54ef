#include "tools/python/probe_training.h"

// NOLINTBEGIN(bugprone-suspicious-include)
#include "tools/engine/training/excerpts.cpp"
#include "tools/engine/training/noise_probes.cpp"
#include "tools/engine/training/probe_training.cpp"
// NOLINTEND(bugprone-suspicious-include)
