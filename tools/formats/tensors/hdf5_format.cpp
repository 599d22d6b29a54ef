// HDF5 files as a cache format. Where K and V are plain datasets, a file is laid out just as a
// safetensors file is. Where they are encoded (hdf5_file.h), their values are not in the file, so
// the layout has the token list and the stored chunks, and Hdf5Session reads the rows.

#include <algorithm>

#include "tools/formats/cache_format.h"
#include "tools/formats/gguf/model_fit.h"
#include "tools/formats/tensors/hdf5_session.h"
#include "tools/formats/tensors/safetensors.h"
#include "tools/formats/tensors/tensor_cache.h"
#include "tools/formats/tensors/tensor_formats.h"

namespace kvtrie {
namespace {

constexpr const char* kName = "hdf5";
// A block costs about a hundred bytes in its record, the index and the session, which would be over
// a tenth of a smaller chunk.
constexpr uint64_t kMinChunkBytes = 1024;
// The writer keeps a gap of up to this size in the session's record, whose size is limited.
constexpr uint64_t kInlineGapBytes = 4096;

// Makes an array of each stored chunk. Arrays are stored by their content, so two files that were
// chunked and compressed alike share the chunks of a common prefix.
void add_chunks(const Hdf5File& hdf5, const std::vector<const Tensor*>& tensors,
                CacheLayout& layout) {
  CacheLayout chunked = layout;
  for (const Tensor* const tensor : tensors) {
    if (!hdf5.is_encoded(*tensor)) continue;
    for (const Extent chunk : hdf5.chunks_of(*tensor)) {
      // The gap before each array may become an array too, and so may that after the last.
      if (chunk.size_bytes >= kMinChunkBytes && chunked.arrays.size() + 2 < kMaxExtents / 2)
        chunked.arrays.push_back({.offset = chunk.offset, .size_bytes = chunk.size_bytes});
    }
  }
  uint64_t inline_bytes = 0;
  for (const Extent gap : gaps_of(chunked))
    inline_bytes += gap.size_bytes <= kInlineGapBytes ? gap.size_bytes : 0;
  if (inline_bytes <= kMaxSessionBodyBytes / 2) layout = std::move(chunked);
}

// Returns the datasets that the import is to know of. An encoded one is left out unless it is part
// of the cache, and so are tokens that cannot be decoded.
TensorFile usable_content(const Hdf5File& hdf5, const TensorCache& cache) {
  const std::vector<const Tensor*> parts = cache.tensors();
  const std::set<const Tensor*> in_cache(parts.begin(), parts.end());
  TensorFile content;
  for (const auto& [name, tensor] : hdf5.content().tensors) {
    const bool is_list = &tensor == cache.tokens || name.ends_with(".positions");
    if (!hdf5.is_encoded(tensor) || in_cache.contains(&tensor) ||
        (is_list && hdf5.obstacle(tensor).empty()))
      content.tensors[name] = tensor;
  }
  return content;
}

Import import_hdf5(const Source& file) {
  const Hdf5File hdf5(file);
  const TensorCache cache = read_plain_cache(hdf5.content(), hdf5);
  const std::vector<const Tensor*> parts = cache.tensors();
  Import result = import_tensors(hdf5, usable_content(hdf5, cache), kName);
  CacheLayout& layout = result.layout;
  if (std::ranges::any_of(parts, [&](const Tensor* part) { return hdf5.is_encoded(*part); })) {
    result.decoded_layout = layout;
    layout.sections.resize(layout.has_tokens ? 1 : 0);
  }

  // So far the layout describes the decoded file, which is longer. Tokens that lie beyond the real
  // one become a detached list.
  layout.size_bytes = file.size();
  std::erase_if(layout.arrays, [&](const Array& array) { return array.offset >= file.size(); });
  if (layout.has_tokens) {
    uint64_t& offset = layout.sections.front().planes.front().offset;
    offset = std::min(offset, file.size());
  }
  if (!result.decoded_layout) return result;

  add_chunks(hdf5, parts, layout);
  std::string warning =
      "has K and V in compressed or chunked datasets, which are stored as they are and share only "
      "equal chunks; contiguous datasets share any prefix, and are quicker to read";
  for (const Tensor* const part : parts) {
    if (const std::string why = hdf5.obstacle(*part); !why.empty())
      warning = fmt::format("is stored whole, but its K and V cannot be read: {}", why);
  }
  result.warning += result.warning.empty() ? warning : "; it also " + warning;
  return result;
}

class Hdf5Format final : public CacheFormat {
 public:
  using CacheFormat::misfit;

  bool has_name(std::string_view name) const override { return name == kName; }

  // To HDF5, the start of a safetensors file that has an HDF5 file among its data is a user block.
  std::optional<Import> import(const Source& file) const override {
    if (!looks_like_hdf5(file) || looks_like_safetensors(file)) return std::nullopt;
    try {
      return import_hdf5(file);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kCorrupt) throw;
      return Import::opaque(file, fmt::format("looks like HDF5, but {}", error.what()));
    }
  }

  // Only the decoded layout tells whether a session without rows can be cut short.
  uint32_t restorable_tokens(SessionReader& reader, const Session& session, uint32_t wanted,
                             uint32_t window) const override {
    if (wanted == session.info.tokens || !Hdf5Session::is_needed_for(session))
      return CacheFormat::restorable_tokens(reader, session, wanted, window);
    try {
      const Session decoded{.info = session.info, .layout = Hdf5Session(reader, session).layout()};
      return CacheFormat::restorable_tokens(reader, decoded, wanted, window);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kUnsupported) throw;
      return 0;
    }
  }

  std::string misfit(const GgufModel& model, const Import& import) const override {
    return kvtrie::misfit(model, import.decoded_layout ? *import.decoded_layout : import.layout);
  }
};

}  // namespace

const CacheFormat& hdf5_format() {
  static const Hdf5Format format;
  return format;
}

}  // namespace kvtrie
