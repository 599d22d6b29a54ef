#pragma once

#include "codec/train/section_trainer.h"
#include "tools/formats/gguf/gguf_model.h"
#include "tools/library/model_settings.h"

namespace kvtrie {

// The ways in which llama.cpp may turn this model's keys, given these flags. A GGUF does not say
// which layer takes which, nor how channels are paired; the trainer sees that in the rows.
ModelHints hints_of(const GgufModel& model, const RopeOptions& flags);

}  // namespace kvtrie
