#include "format/runtime/model_provider.h"

namespace kvtrie {

void ModelProvider::offer(ModelSource source) {
  source_ = std::move(source);
  model_.reset();
}

bool ModelProvider::has_model(const ModelIdentity& identity) const {
  return identity.is_known() && identity.is_same_model(source_.identity);
}

void ModelProvider::require_model(const SessionInfo& info) const {
  const ModelIdentity& given = source_.identity;
  if (info.identity.is_known() ? has_model(info.identity) : given.is_known()) return;
  fail(
      ErrorKind::kModelMismatch, Remedy::kGiveModel, "'{}' needs {}{}", info.name,
      info.identity.is_known() ? "the model " + info.identity.describe() : "the model that made it",
      given.is_known() ? ", not " + given.describe() : "");
}

PortableModel& ModelProvider::model_for(const SessionInfo& info) {
  require_model(info);
  if (!model_) model_ = std::make_unique<PortableModel>(source_.open(), pool_, kernels_);
  return *model_;
}

}  // namespace kvtrie
