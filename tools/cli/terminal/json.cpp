#include "tools/cli/terminal/json.h"

namespace kvtrie {

Json json_of(float number) { return Json::parse(fmt::format("{}", number)); }

Json json_of(const SessionInfo& info) {
  const ModelIdentity& identity = info.identity;
  Json model;
  if (identity.is_known()) {
    model = {{"name", identity.name},
             {"fingerprint", to_hex(identity.weights)},
             {"settings", identity.settings}};
  }
  return {
      {"name", info.name},
      {"format", info.format},
      {"codec", traits(info.codec).name},
      {"needs_model", info.decodes_with_model()},
      {"max_kl", info.is_lossy() ? json_of(info.max_kl) : Json()},
      {"tokens", info.tokens ? Json(*info.tokens) : Json()},
      {"source_bytes", info.source_bytes},
      {"model", model},
      {"rotation",
       identity.rotation == Rotation::kUnknown ? Json() : Json(identity.rotation == Rotation::kOn)},
      {"kv_heads", identity.kv_heads == 0 ? Json() : Json(identity.kv_heads)},
      {"origin", kOriginNames[static_cast<size_t>(info.origin)]},
      {"modified_ns", info.modified_ns},
      {"stored_s", info.stored_s},
      {"meta", info.labels}};
}

}  // namespace kvtrie
