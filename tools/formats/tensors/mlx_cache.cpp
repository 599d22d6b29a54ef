#include <algorithm>
#include <charconv>

#include "codec/error.h"
#include "format/records/limits.h"
#include "tools/formats/tensors/tensor_cache.h"

namespace kvtrie {
namespace {

constexpr size_t kMostScalars = 8;
constexpr size_t kLongestClassName = 64;

// A place says where one cache object is in the file.
struct Place {
  std::string class_name;
  std::string tensors;  // the start of their names
  std::string scalars;  // the start of their keys in the metadata, in the old layout
};

class MlxReader {
 public:
  MlxReader(const TensorFile& content, const Source& file)
      : content_(content),
        file_(file),
        is_new_(content.metadata.contains("2.0") && text("2.0").empty()) {}

  std::optional<TensorCache> read() {
    const auto class_of = [&](uint32_t index) {
      return text(fmt::format("{}.{}", is_new_ ? 1 : 2, index));
    };
    if (class_of(0).empty()) return std::nullopt;
    for (uint32_t index = 0; !class_of(index).empty(); ++index) {
      const Place place{.class_name = class_of(index),
                        .tensors = std::to_string(index),
                        .scalars = fmt::format("0.{}", index)};
      bool has_rows = false;
      for (const Place& member : members_of(place)) {
        const bool is_rows = !has_rows && add_rows(member, index);
        has_rows = has_rows || is_rows;
        if (!is_rows) add_states(member.tensors + ".");
      }
    }
    return std::move(cache_);
  }

 private:
  std::string text(const std::string& key) const {
    const auto found = content_.metadata.find(key);
    return found != content_.metadata.end() ? found->second : "";
  }

  std::vector<int64_t> integers(const std::string& name, size_t most) const {
    const Tensor* const tensor = content_.find(name);
    return (tensor != nullptr ? tensor->integers(file_, most) : std::nullopt)
        .value_or(std::vector<int64_t>());
  }

  std::vector<Place> members_of(const Place& place) const {
    if (place.class_name != "CacheList") return {place};
    std::vector<Place> members;
    for (size_t i = 0;; ++i) {
      const std::vector<int64_t> letters =
          integers(fmt::format("{}.{}.1", place.tensors, i), kLongestClassName);
      Place member{.class_name = is_new_ ? std::string(letters.begin(), letters.end())
                                         : text(fmt::format("{}.0.{}", place.scalars, i)),
                   .tensors = fmt::format("{}.{}{}", place.tensors, i, is_new_ ? ".0" : ""),
                   .scalars = fmt::format("{}.1.{}", place.scalars, i)};
      if (member.class_name.empty()) return members.empty() ? std::vector{place} : members;
      members.push_back(std::move(member));
    }
  }

  // Returns the object's scalars, up to the first that is missing or is no count.
  std::vector<uint32_t> scalars_of(const Place& place) const {
    std::vector<uint32_t> scalars;
    for (size_t i = 0; i < kMostScalars; ++i) {
      int64_t value = -1;
      if (is_new_) {
        const std::vector<int64_t> one = integers(fmt::format("{}.{}", place.tensors, i + 2), 1);
        if (!one.empty()) value = one.front();
      } else {
        const std::string digits = text(fmt::format("{}.{}", place.scalars, i));
        std::from_chars(digits.data(), digits.data() + digits.size(), value);
      }
      if (value < 0 || value > kMaxRows) break;
      scalars.push_back(static_cast<uint32_t>(value));
    }
    return scalars;
  }

  // Once a rotating cache has wrapped round, its first `keep` cells stay, and the others are a
  // ring.
  static std::vector<CellRing> rotating(uint32_t cells, uint32_t offset, uint32_t keep,
                                        uint32_t next) {
    if (offset == next) return {{.count = offset, .sliding = true}};
    if (offset < cells || keep >= cells || next < keep || next > cells) return {};
    const uint32_t count = cells - keep;
    return {{.count = keep},
            {.first_position = offset - count,
             .first_cell = keep,
             .count = count,
             .turn = (next - keep) % count,
             .sliding = true}};
  }

  std::vector<CellRing> rings_of(const std::string& kind, const std::vector<uint32_t>& s,
                                 uint32_t cells) const {
    if (kind == "KVCache" || kind == "ConcatenateKVCache")
      return {{.count = s.empty() ? cells : s[0]}};
    if (kind == "QuantizedKVCache" && s.size() >= 3) return {{.count = s[s.size() - 3]}};
    if (kind == "RotatingKVCache" && s.size() >= 4)
      return is_new_ ? rotating(cells, s[0], s[1], s[3])
                     : rotating(cells, s[s.size() - 2], s[0], s.back());
    if (kind == "ChunkedKVCache" && s.size() >= 2)
      return {{.first_position = s.back(),
               .count = is_new_ ? s[0] - s.back() : cells,
               .sliding = true}};
    return {};
  }

  bool add_rows(const Place& place, uint32_t index) {
    const bool is_packed = place.class_name == "QuantizedKVCache";
    TensorLayer layer{.index = index};
    for (const std::string_view part :
         is_packed ? std::vector{".0", ".1", ".2"} : std::vector{""}) {
      layer.keys.push_back(content_.find(fmt::format("{}.0{}", place.tensors, part)));
      layer.values.push_back(content_.find(fmt::format("{}.1{}", place.tensors, part)));
    }
    const uint32_t cells = layer.cells();
    if (cells == 0) return false;
    const std::vector<uint32_t> scalars = scalars_of(place);
    layer.rings = rings_of(place.class_name, scalars, cells);
    if (layer.rings.empty() || layer.rings.back().count > cells - layer.rings.back().first_cell)
      return false;
    if (is_packed) layer.code_bits = scalars.back();
    cache_.layers.push_back(std::move(layer));
    return true;
  }

  void add_states(const std::string& prefix) {
    for (auto at = content_.tensors.lower_bound(prefix);
         at != content_.tensors.end() && at->first.starts_with(prefix); ++at)
      cache_.states.insert(&at->second);
  }

  const TensorFile& content_;
  const Source& file_;
  bool is_new_;
  TensorCache cache_;
};

}  // namespace

std::optional<TensorCache> read_mlx_cache(const TensorFile& content, const Source& file) {
  return MlxReader(content, file).read();
}

}  // namespace kvtrie
