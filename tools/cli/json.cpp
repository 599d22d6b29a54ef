#include "tools/cli/json.h"

namespace kvtrie {

Json json_of(const SessionInfo& info) {
  constexpr std::array kOrigins{"computed", "imported", "shifted"};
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
      {"codec", "exact"},
      {"tokens", info.tokens ? Json(*info.tokens) : Json()},
      {"source_bytes", info.source_bytes},
      {"model", model},
      {"rotation",
       identity.rotation == Rotation::kUnknown ? Json() : Json(identity.rotation == Rotation::kOn)},
      {"kv_heads", identity.kv_heads == 0 ? Json() : Json(identity.kv_heads)},
      {"origin", kOrigins[static_cast<size_t>(info.origin)]},
      {"modified_ns", info.modified_ns},
      {"meta", info.labels}};
}

}  // namespace kvtrie
