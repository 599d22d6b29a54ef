#pragma once

#include <map>

#include "format/session/session_reader.h"

namespace kvtrie {

// Presents a stored file without its rows and states, which read as 0xff, a byte that is valid in
// no field. An importer can parse it again.
class SkeletonFile final : public Source, private Sink {
 public:
  SkeletonFile(SessionReader& reader, const Session& session);

  uint64_t size() const override { return size_bytes_; }
  void read(uint64_t offset, ByteSpan bytes) const override;

  // Throws any damage that `read` met. An importer takes such an error for a wrong variant, and so
  // hides it.
  void rethrow_damage() const {
    if (damage_) std::rethrow_exception(damage_);
  }

 private:
  struct Part {
    Bytes bytes;
    Chunk unread;
  };

  void write(uint64_t offset, ByteView bytes) override {
    parts_[offset].bytes.assign(bytes.begin(), bytes.end());
  }
  Bytes decode(const Chunk& chunk) const;

  SessionReader& reader_;
  uint64_t size_bytes_;
  mutable std::map<uint64_t, Part> parts_;
  mutable std::exception_ptr damage_;
};

}  // namespace kvtrie
