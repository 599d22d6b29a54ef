#pragma once

#include <functional>
#include <memory>

#include "codec/model/portable_model.h"
#include "format/records/session.h"

namespace kvtrie {

// A model that is at hand. Its weights are opened only if they are needed.
struct ModelSource {
  ModelIdentity identity;
  std::function<std::unique_ptr<const ModelWeights>()> open;
};

// Supplies the model to the codecs that must run one to code or decode a session.
class ModelProvider {
 public:
  ModelProvider(ThreadPool& pool, const Kernels& kernels, ModelSource source)
      : pool_(pool), kernels_(kernels), source_(std::move(source)) {}

  // The new model takes the place of any that was offered before.
  void offer(ModelSource source);
  bool has_model(const ModelIdentity& identity) const;
  // Both throw, naming the session's model, unless that model is at hand. Any model will do for a
  // session whose model was never recorded.
  void require_model(const SessionInfo& info) const;
  PortableModel& model_for(const SessionInfo& info);

 private:
  ThreadPool& pool_;
  const Kernels& kernels_;
  ModelSource source_;
  std::unique_ptr<PortableModel> model_;
};

}  // namespace kvtrie
