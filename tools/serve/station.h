#pragma once

#include "tools/serve/executor.h"
#include "tools/serve/llama/llama_backend.h"
#include "tools/serve/llama/media_prompts.h"
#include "tools/serve/store/miss_explainer.h"
#include "tools/serve/training/trainer.h"

namespace kvtrie {

struct StationOptions {
  HttpAddress upstream;
  bool is_upstream = false;  // The server was not started by this process.
  bool isolates_keys = false;
  StoreOptions store;
  TrainingOptions training;
  // Returns the settings of one of a router's servers, given its flags, or else of the only server.
  std::function<ServerSettings(const std::vector<std::string>* arguments)> settings_of;
};

// These serve all stations.
struct SharedParts {
  SlotStore store;
  DiskBudget& budget;
  const std::atomic<bool>& is_forgetting;
};

// A station is all that the proxy keeps for one running server of one model.
class Station {
 public:
  // `model` is a router's name for it, or else empty.
  Station(const StationOptions& options, const SharedParts& parts, std::string model,
          const ServerSettings& settings);

  const std::string& model() const { return model_; }
  Clock::time_point opened_at() const { return opened_at_; }
  LlamaBackend& backend() { return backend_; }
  Executor& executor() { return executor_; }
  MediaPrompts& media() { return media_; }
  MissExplainer& explainer() { return explainer_; }

  // This does not wait.
  void end_training();

  // Saves the slots, once no request is left. Returns false if one could not be saved.
  bool stop();

 private:
  std::string model_;
  Clock::time_point opened_at_ = Clock::now();
  LlamaBackend backend_;
  Executor executor_;
  MediaPrompts media_;
  MissExplainer explainer_;
  std::optional<Trainer> trainer_;
};

}  // namespace kvtrie
