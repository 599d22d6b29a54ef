#include "tools/serve/store/saved_slot.h"

#include "tools/serve/store/store_options.h"

namespace kvtrie {

// Sessions of the same model, client, tokens and cache types take each other's place.
std::string session_name(const Import& import, const ServedModel& model, KeyTag key_tag) {
  uint64_t hash = checksum_of(bytes_of(import.tokens), model.identity.key() + key_tag);
  for (const Section& section : import.layout.sections) {
    if (section.sliding) continue;
    for (const Plane& plane : section.planes)
      hash = checksum_of(bytes_of(traits(plane.shape.type).name), hash);
  }
  const auto mix = [&](auto value) {
    hash = checksum_of(bytes_of(std::array{static_cast<uint8_t>(value)}), hash);
  };
  mix(import.info.origin);  // A doubtful state must not replace a trusted one.
  if (model.rope_factors != RopeFactors::kUnknown) mix(model.rope_factors);
  return fmt::format("{}{:016x}", kServeNamePrefix, hash);
}

}  // namespace kvtrie
