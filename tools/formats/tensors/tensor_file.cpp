#include "tools/formats/tensors/tensor_file.h"

#include <algorithm>
#include <charconv>

#include "codec/error.h"

namespace kvtrie {
namespace {

constexpr auto kTypes =
    std::to_array<std::pair<const char*, ElementType>>({{"F32", ElementType::kF32},
                                                        {"F16", ElementType::kF16},
                                                        {"BF16", ElementType::kBf16},
                                                        {"F8_E4M3", ElementType::kF8E4m3},
                                                        {"F8_E5M2", ElementType::kF8E5m2},
                                                        {"I32", ElementType::kI32}});

}  // namespace

uint32_t dtype_bytes(std::string_view dtype) {
  const size_t digits = std::min(dtype.find_first_of("123456789"), dtype.size());
  uint32_t bits = 0;
  std::from_chars(dtype.data() + digits, dtype.data() + dtype.size(), bits);
  return dtype == "BOOL" ? 1 : bits % 8 == 0 && bits <= 64 ? bits / 8 : 0;
}

const char* dtype_of(ElementType type) {
  for (const auto& [name, known] : kTypes) {
    if (known == type) return name;
  }
  return "U8";
}

ElementType Tensor::element_type() const {
  for (const auto& [name, type] : kTypes) {
    if (dtype == name) return type;
  }
  return ElementType::kBytes;
}

std::optional<std::vector<int64_t>> Tensor::integers(const Source& file, uint64_t most) const {
  const uint32_t unit = dtype_bytes(dtype);
  const bool is_signed = dtype.starts_with('I');
  if ((!is_signed && !dtype.starts_with('U')) || unit == 0 || size_bytes / unit > most)
    return std::nullopt;
  Bytes bytes(size_bytes);
  file.read(offset, bytes);
  std::vector<int64_t> values(size_bytes / unit);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = is_signed && bytes[(i + 1) * unit - 1] >= 0x80 ? -1 : 0;
    std::memcpy(&values[i], &bytes[i * unit], unit);
  }
  return values;
}

const Tensor* TensorFile::find(const std::string& name) const {
  const auto found = tensors.find(name);
  return found != tensors.end() ? &found->second : nullptr;
}

void TensorFile::check(uint64_t begin, uint64_t end) const {
  std::multimap<uint64_t, const decltype(tensors)::value_type*> by_offset;
  for (const auto& entry : tensors) {
    const auto& [name, tensor] = entry;
    uint64_t size_bytes = dtype_bytes(tensor.dtype);
    bool overflows = false;
    for (const uint64_t length : tensor.shape)
      overflows = __builtin_mul_overflow(size_bytes, length, &size_bytes) || overflows;
    if (dtype_bytes(tensor.dtype) != 0 && (overflows || size_bytes != tensor.size_bytes))
      fail(ErrorKind::kCorrupt, "the tensor '{}' is not of the size that its shape gives", name);
    if (tensor.offset > end || tensor.size_bytes > end - tensor.offset)
      fail(ErrorKind::kCorrupt, "the tensor '{}' reaches past its end", name);
    if (tensor.size_bytes != 0) by_offset.emplace(tensor.offset, &entry);
  }
  for (const auto& [offset, entry] : by_offset) {
    if (offset < begin)
      fail(ErrorKind::kCorrupt, "the tensor '{}' overlaps another part", entry->first);
    begin = offset + entry->second.size_bytes;
  }
}

}  // namespace kvtrie
