#pragma once

// This gives ProbeTraining for any ProbedModel, as long as tools/engine/training declares it for a
// LlamaModel only. probe_training.cpp compiles the same source under the same names.

#include "tools/engine/training/llama_model.h"
#include "tools/engine/training/probed_model.h"

#define LlamaModel ProbedModel
#include "tools/engine/training/probe_training.h"
