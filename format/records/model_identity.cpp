#include "format/records/model_identity.h"

#include "format/records/limits.h"

namespace kvtrie {

uint64_t ModelIdentity::key() const {
  Bytes bytes;
  ByteWriter out(bytes);
  write_digest(weights, out);
  out.bytes(bytes_of(settings));
  return checksum_of(bytes);
}

std::string ModelIdentity::describe() const {
  if (!is_known()) return "an unrecorded model";
  return fmt::format("{} ({}{}{})", name, to_hex(weights).substr(0, 16),
                     settings.empty() ? "" : ", ", settings);
}

ModelIdentity read_identity(ByteReader& in) {
  ModelIdentity identity;
  identity.weights = read_digest(in);
  identity.settings = in.text(kMaxLabelBytes, "model settings");
  identity.name = in.text(kMaxLabelBytes, "model name");
  identity.rotation = in.bounded(Rotation::kOn, "rotation");
  identity.kv_heads = in.bounded(UINT32_MAX, "head count");
  return identity;
}

void write_identity(const ModelIdentity& identity, ByteWriter& out) {
  write_digest(identity.weights, out);
  out.text(identity.settings);
  out.text(identity.name);
  out.u8(static_cast<uint8_t>(identity.rotation));
  out.varint(identity.kv_heads);
}

}  // namespace kvtrie
