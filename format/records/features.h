#pragma once

#include <cstdint>

#include "codec/byte_reader.h"
#include "codec/element_type.h"

namespace kvtrie {

struct Session;

// An archive's required features are bits in its commit slots (spec, "How the format grows"). Each
// stands for something that an earlier release cannot decode, so that release refuses the archive
// and does not report damage. A writer sets a bit only when the archive needs it.
using Features = uint32_t;

constexpr Features kFp8Feature = 1U << 0;  // Version 1.1 added the types f8_e4m3 and f8_e5m2.
constexpr Features kFreedSpaceFeature = 1U << 1;  // Version 1.2 frees space in place.
constexpr Features kKnownFeatures = kFp8Feature | kFreedSpaceFeature;

// Returns the features that an archive must declare to hold this session.
Features features_of(const Session& session);

// Reads an element type, and throws if no version has it.
inline ElementType read_element_type(ByteReader& in, std::string_view field) {
  return kElementTypes[in.bounded(kElementTypes.size() - 1, field)];
}

}  // namespace kvtrie
