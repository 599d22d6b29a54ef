#pragma once

#include <cstdint>

#include "codec/byte_reader.h"
#include "codec/element_type.h"

namespace kvtrie {

struct Profile;
struct Session;

// An archive's required features are bits in its commit slots (spec, "How the format grows"). Each
// stands for something that an earlier release cannot decode, so that release refuses the archive
// and does not report damage. A writer sets a bit only when the archive needs it.
using Features = uint32_t;

constexpr Features kFp8Feature = 1U << 0;  // Version 1.1 added the types f8_e4m3 and f8_e5m2.
constexpr Features kFreedSpaceFeature = 1U << 1;  // Version 1.2 frees space in place.
constexpr Features kWideBasisFeature = 1U << 2;   // Version 1.3 added wide bases.
constexpr Features kStateFeature = 1U << 3;       // Version 1.4 codes recurrent states as matrices.
constexpr Features kQuickFeature = 1U << 4;  // Version 1.5 added quick blocks, exact and lossy.
constexpr Features kKnownFeatures =
    kFp8Feature | kFreedSpaceFeature | kWideBasisFeature | kStateFeature | kQuickFeature;

// These return the features that an archive must declare to hold the session, or the profile.
Features features_of(const Session& session);
Features features_of(const Profile& profile);

// Reads an element type, and throws if no version has it.
inline ElementType read_element_type(ByteReader& in, std::string_view field) {
  return kElementTypes[in.bounded(kElementTypes.size() - 1, field)];
}

}  // namespace kvtrie
