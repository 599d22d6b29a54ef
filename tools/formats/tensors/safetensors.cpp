#include "tools/formats/tensors/safetensors.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "codec/byte_reader.h"

namespace kvtrie {
namespace {

using Json = nlohmann::json;

constexpr uint64_t kLengthBytes = 8;
constexpr uint64_t kLargestHeaderBytes = uint64_t{16} << 20;  // a cache's has a few hundred kB

std::vector<uint64_t> sizes_of(const Json& list) {
  if (!list.is_array() || !std::ranges::all_of(list, &Json::is_number_unsigned))
    fail(ErrorKind::kCorrupt, "its header has a malformed shape or offset");
  return list;
}

}  // namespace

bool looks_like_safetensors(const Source& file) {
  std::array<uint8_t, kLengthBytes + 1> start{};
  if (file.size() < start.size()) return false;
  file.read(0, start);
  // No text has such a length.
  return start.back() == '{' && (load<uint64_t>(start.data()) >> 48 == 0 || start[7] >= 0x80);
}

TensorFile read_safetensors(const Source& file) try {
  Bytes header(kLengthBytes);
  file.read(0, header);
  const auto length = load<uint64_t>(header.data());
  if (length > file.size() - kLengthBytes)
    fail(ErrorKind::kCorrupt, "its header reaches past its end");
  if (length > kLargestHeaderBytes) fail(ErrorKind::kCorrupt, "its header is too large");
  header.resize(length);
  file.read(kLengthBytes, header);
  const Json entries = Json::parse(header);
  TensorFile content;
  for (const auto& [name, entry] : entries.items()) {
    if (name == "__metadata__") {
      for (const auto& [key, value] : entry.items()) {
        if (value.is_string()) content.metadata[key] = value;
      }
      continue;
    }
    const std::vector<uint64_t> range = sizes_of(entry.at("data_offsets"));
    if (range.size() != 2 || range[0] > range[1] || range[1] > file.size())
      fail(ErrorKind::kCorrupt, "the tensor '{}' reaches past its end", name);
    content.tensors[name] = {.dtype = entry.at("dtype"),
                             .shape = sizes_of(entry.at("shape")),
                             .offset = kLengthBytes + length + range[0],
                             .size_bytes = range[1] - range[0]};
  }
  content.check(kLengthBytes + length, file.size());
  return content;
} catch (const Json::exception&) {
  fail(ErrorKind::kCorrupt, "its header is malformed");
}

Sink& begin_safetensors(TensorFile& content, const OpenSink& open) {
  Json entries = Json::object();
  if (!content.metadata.empty()) entries["__metadata__"] = content.metadata;
  uint64_t end = 0;
  // The widest types come first, so that all are aligned.
  for (const bool is_wide : {true, false}) {
    for (auto& [name, tensor] : content.tensors) {
      if ((dtype_bytes(tensor.dtype) >= 4) != is_wide) continue;
      tensor.offset = std::exchange(end, end + tensor.size_bytes);
      entries[name] = {
          {"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {tensor.offset, end}}};
    }
  }
  std::string header = entries.dump(-1, ' ', false, Json::error_handler_t::replace);
  header.append(-header.size() % kLengthBytes, ' ');
  for (auto& [name, tensor] : content.tensors) tensor.offset += kLengthBytes + header.size();
  Sink& file = open(kLengthBytes + header.size() + end);
  file.write(0, bytes_of(std::array{uint64_t{header.size()}}));
  file.write(kLengthBytes, bytes_of(header));
  return file;
}

}  // namespace kvtrie
