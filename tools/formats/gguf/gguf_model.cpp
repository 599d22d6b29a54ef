#include "tools/formats/gguf/gguf_model.h"

#include <algorithm>
#include <array>

#include "format/records/cache_layout.h"
#include "format/records/limits.h"
#include "tools/formats/parsing/source_cursor.h"

namespace kvtrie {
namespace {

constexpr uint32_t kGgufMagic = 0x46554747;
constexpr uint32_t kString = 8;
constexpr uint32_t kList = 9;
// These are the sizes of GGUF's value types, by id. Strings and arrays have 0.
constexpr std::array<uint32_t, 13> kScalarBytes{1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
constexpr uint64_t kMostEntries = 1 << 16;
constexpr uint64_t kLongestText = 1 << 16;
constexpr uint64_t kLongestSetting = 1 << 24;
constexpr uint64_t kMostNumbers = 1 << 20;
constexpr uint64_t kMostRopePairs = 512;
constexpr std::array<std::string_view, 3> kRopeFactors{
    "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"};

void expect(bool holds, std::string_view otherwise) { SourceCursor::expect(holds, otherwise); }

std::string read_text(SourceCursor& in) {
  const uint64_t size = in.u64();
  expect(size <= kLongestText, "a name in it is too long");
  return std::string(text_of(in.bytes(size)));
}

struct Value {
  uint32_t type = 0;
  uint64_t count = 1;
  uint64_t offset = 0;
};

Value skip_value(SourceCursor& in) {
  Value value{.type = in.u32()};
  if (value.type == kList) {
    value.type = in.u32();
    value.count = in.u64();
  }
  expect(value.type < kScalarBytes.size() && value.type != kList,
         "it has a value of an unknown type");
  value.offset = in.offset();
  if (value.type != kString) in.skip(value.count, kScalarBytes[value.type]);
  for (uint64_t i = 0; i < value.count && value.type == kString; ++i) in.skip(in.u64());
  return value;
}

// A new name, licence, tokenizer or chat template leaves every cache valid.
bool affects_cache(std::string_view key) {
  return key == "general.architecture" ||
         std::ranges::none_of(std::array{"general.", "tokenizer.", "split.", "quantize."},
                              [&](std::string_view prefix) { return key.starts_with(prefix); });
}

Digest digest_since(SourceCursor& in, uint64_t start, uint64_t seed) {
  const uint64_t size = in.offset() - start;
  expect(size <= kLongestSetting, "a setting in it is too long");
  in.seek(start);
  return digest_of(in.bytes(size), seed);
}

void read_setting(SourceCursor& in, GgufModel& model, uint64_t& numbers_left) {
  const uint64_t start = in.offset();
  const std::string key = read_text(in);
  const Value value = skip_value(in);
  const uint64_t end = in.offset();
  if (affects_cache(key)) model.header_digest += digest_since(in, start, 0);
  in.seek(value.offset);
  if (key == "tokenizer.ggml.tokens") model.vocabulary = value.count;
  if (key == "tokenizer.ggml.tokens" && value.type == kString) model.tokens_offset = value.offset;
  if (key == "tokenizer.ggml.token_type") model.token_types_offset = value.offset;
  if (value.type == kString && value.count == 1) {
    if (key == "general.architecture") model.architecture = read_text(in);
    if (key.ends_with(".rope.scaling.type")) model.rope_scaling = read_text(in);
    if (key == "tokenizer.ggml.model") model.tokenizer = read_text(in);
    if (key == "general.name") model.name = read_text(in).substr(0, kMaxLabelBytes);
  } else if (value.type != kString && !key.starts_with("tokenizer.") &&
             value.count <= std::min<uint64_t>(kMaxSectionPlanes, numbers_left)) {
    numbers_left -= value.count;
    std::vector<uint64_t>& numbers = model.numbers[key.substr(key.find('.') + 1)];
    numbers.assign(value.count, 0);
    for (uint64_t& number : numbers)
      std::memcpy(&number, in.bytes(kScalarBytes[value.type]).data(), kScalarBytes[value.type]);
    if (key == "split.count")
      model.files = static_cast<uint32_t>(std::clamp<uint64_t>(model.number("count"), 1, 99999));
  }
  in.seek(end);
}

}  // namespace

uint64_t GgufModel::number(std::string_view key, uint64_t otherwise) const {
  const auto found = numbers.find(key);
  return found == numbers.end() || found->second.empty() ? otherwise
                                                         : std::ranges::max(found->second);
}

float GgufModel::real(std::string_view key, float otherwise) const {
  const auto value = std::bit_cast<float>(static_cast<uint32_t>(number(key)));
  return value > 0 ? value : otherwise;
}

std::vector<std::filesystem::path> gguf_files(const std::filesystem::path& first, uint32_t count) {
  const auto suffix = [&](uint32_t part) {
    return fmt::format("-{:05}-of-{:05}.gguf", part, count);
  };
  const std::string name = first.string();
  if (count > 1 && !name.ends_with(suffix(1))) {
    fail(ErrorKind::kInvalidArgument, "{} is part of a split model; give the file that ends in {}",
         name, suffix(1));
  }
  std::vector paths{first};
  for (uint32_t part = 2; part <= count; ++part)
    paths.emplace_back(name.substr(0, name.size() - suffix(1).size()) + suffix(part));
  return paths;
}

GgufModel read_gguf(const Source& file) {
  SourceCursor in(file);
  expect(in.remaining() >= 4 && in.u32() == kGgufMagic, "it does not begin with GGUF");
  const uint32_t version = in.u32();
  expect(version == 2 || version == 3, "its version is unknown");
  const uint64_t tensors = in.u64();
  const uint64_t settings = in.u64();
  expect(settings <= kMostEntries, "it has too many settings");
  GgufModel model;
  uint64_t numbers_left = kMostNumbers;
  for (uint64_t i = 0; i < settings; ++i) read_setting(in, model, numbers_left);
  std::vector<Extent> factors;
  for (uint64_t i = 0; i < tensors; ++i) {
    const uint64_t start = in.offset();
    std::string name = read_text(in);
    const uint32_t dimensions = in.u32();
    GgufTensor tensor{.columns = dimensions > 0 ? in.u64() : 0,
                      .rows = dimensions > 1 ? in.u64() : 1};
    for (uint32_t d = 2; d < dimensions; ++d) tensor.rows *= in.u64() == 1 ? 1 : 0;
    tensor.type = in.u32();
    tensor.offset = in.u64();
    if (std::ranges::count(kRopeFactors, name) != 0 && tensor.type == 0 &&
        tensor.columns <= kMostRopePairs && factors.size() < kRopeFactors.size())
      factors.push_back({.offset = tensor.offset, .size_bytes = tensor.columns * sizeof(float)});
    if (model.tensors.size() < kMostEntries) model.tensors.emplace(std::move(name), tensor);
    model.header_digest += digest_since(in, start, 1);
  }
  const uint64_t alignment =
      std::clamp<uint64_t>(model.number("alignment", 32), 1, kLongestSetting);
  model.data_offset = std::min((in.offset() + alignment - 1) / alignment * alignment, in.end());
  for (const Extent extent : factors) {
    const uint64_t size = in.end() - model.data_offset;
    if (extent.offset > size || extent.size_bytes > size - extent.offset) continue;
    file.read(
        model.data_offset + extent.offset,
        writable_bytes_of(model.rope_factors.emplace_back(extent.size_bytes / sizeof(float))));
  }
  return model;
}

}  // namespace kvtrie
