#pragma once

#include <string>

#include "format/hash/digest.h"

namespace kvtrie {

// This says whether a quantised cache was Hadamard-rotated, which early files do not record.
enum class Rotation : uint8_t { kUnknown, kOff, kOn };

// This identifies the model that computed a cache (spec, "Sessions").
struct ModelIdentity {
  Digest weights;        // zero if the model was never recorded
  std::string settings;  // adapters and RoPE overrides, in a canonical form
  std::string name;      // for people; never compared
  Rotation rotation = Rotation::kUnknown;
  uint32_t kv_heads = 0;  // 0 if unknown

  bool is_known() const { return static_cast<bool>(weights); }
  bool is_same_model(const ModelIdentity& other) const {
    return weights == other.weights && settings == other.settings;
  }
  uint64_t key() const;
  std::string describe() const;
  bool operator==(const ModelIdentity&) const = default;
};

ModelIdentity read_identity(ByteReader& in);
void write_identity(const ModelIdentity& identity, ByteWriter& out);

}  // namespace kvtrie
