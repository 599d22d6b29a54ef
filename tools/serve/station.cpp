#include "tools/serve/station.h"

namespace kvtrie {

Station::Station(const StationOptions& options, const SharedParts& parts, std::string model,
                 const ServerSettings& settings)
    : model_(std::move(model)),
      backend_(LlamaClient(options.upstream).for_model(model_),
               {.server = settings,
                .upstream_name = options.is_upstream
                                     ? std::optional(options.upstream.url() + " " + model_)
                                     : std::nullopt,
                .isolates_keys = options.isolates_keys},
               parts.store),
      executor_(backend_,
                {.save_idle = settings.save_idle,
                 .own_codec = options.store.is_lossy_when_full ? Codec::kExact
                                                               : options.store.coding.codec().id},
                parts.store.counters),
      explainer_(options.store, parts.store.finder.trust(), parts.store.archivist,
                 parts.store.counters) {
  if (!options.store.coding.is_lossy()) return;
  TrainingOptions training = options.training;
  training.has_other_models = training.has_other_models || !model_.empty();
  trainer_.emplace(options.store, training,
                   Trainer::Parts{.executor = executor_,
                                  .backend = backend_,
                                  .store = parts.store,
                                  .budget = parts.budget,
                                  .is_held = parts.is_forgetting});
}

void Station::end_training() {
  if (trainer_) trainer_->begin_to_stop();
}

bool Station::stop() {
  end_training();
  explainer_.finish();
  const bool has_saved_all = executor_.stop();
  backend_.leave_nothing_private();
  return has_saved_all;
}

}  // namespace kvtrie
