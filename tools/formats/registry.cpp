#include "tools/formats/cache_format.h"

namespace kvtrie {

#define KVTRIE_FORMAT(function) const CacheFormat& function();
#include "tools/formats/registry.inc"
#undef KVTRIE_FORMAT

namespace {

const std::vector<const CacheFormat*>& registry() {
#define KVTRIE_FORMAT(function) &function(),
  static const std::vector<const CacheFormat*> formats{
#include "tools/formats/registry.inc"
  };
#undef KVTRIE_FORMAT
  return formats;
}

// This also stands for a format that only a later release knows.
class OpaqueFormat final : public CacheFormat {
 public:
  bool has_name(std::string_view name) const override { return name == kOpaqueFormat; }
  std::optional<Import> import(const Source& /*file*/) const override { return std::nullopt; }
  uint32_t restorable_tokens(SessionReader& /*reader*/, const Session& /*session*/,
                             uint32_t /*wanted*/, uint32_t /*window*/) const override {
    return 0;
  }
};

}  // namespace

const CacheFormat& format_of(const SessionInfo& info) {
  for (const CacheFormat* const format : registry()) {
    if (format->has_name(info.format)) return *format;
  }
  static const OpaqueFormat opaque;
  return opaque;
}

Import import_file(const Source& file) {
  for (const CacheFormat* const format : registry()) {
    if (std::optional<Import> import = format->import(file)) return std::move(*import);
  }
  return Import::opaque(file, "is in no format that kvtrie knows");
}

}  // namespace kvtrie
