#pragma once

// The runtime is what long work needs beside its data: threads, a way to report progress and be
// cancelled, and perhaps a model. A front end makes one, and passes it down. One thread at a time
// may use it.

#include <algorithm>

#include "format/os/processors.h"
#include "format/runtime/model_provider.h"
#include "format/runtime/progress_token.h"
#include "format/runtime/workers.h"

namespace kvtrie {

// Returns one thread for each core. More than 16 would outrun any disk, and each holds about
// 10 MiB.
inline size_t default_threads() { return std::clamp<size_t>(usable_processors(), 1, 16); }

struct Runtime {
  // Zero threads means default_threads().
  explicit Runtime(size_t threads = 1, const Kernels& kernels = default_kernels(),
                   ModelSource model = {})
      : pool(threads == 0 ? default_threads() : threads),
        workers(pool, kernels),
        models(pool, kernels, std::move(model)) {}

  ThreadPool pool;
  Workers workers;
  ProgressToken progress;
  ModelProvider models;
};

}  // namespace kvtrie
