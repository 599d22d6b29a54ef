#include <ggml-backend.h>
#include <ggml.h>

#include "tools/engine/linked/tape.h"

namespace kvtrie {
namespace {

const ggml_tensor& root_of(const ggml_tensor& tensor) {
  const ggml_tensor* const root = tensor.view_src != nullptr ? tensor.view_src : &tensor;
  return *root;
}

size_t size_of(const ggml_tensor& tensor) { return static_cast<size_t>(ggml_nelements(&tensor)); }

// Calls visit(index, offset in bytes, count) for each run of elements that are stored in a row.
template <class Visit>
void for_each_run(const ggml_tensor& tensor, const Visit& visit) {
  const auto width = static_cast<size_t>(tensor.ne[0]);
  const size_t run = tensor.nb[0] == ggml_type_size(tensor.type) ? width : 1;
  size_t index = 0;
  for (int64_t c = 0; c < tensor.ne[3]; ++c) {
    for (int64_t b = 0; b < tensor.ne[2]; ++b) {
      for (int64_t a = 0; a < tensor.ne[1]; ++a) {
        const size_t row = a * tensor.nb[1] + b * tensor.nb[2] + c * tensor.nb[3];
        for (size_t i = 0; i < width; i += run, index += run)
          visit(index, row + i * tensor.nb[0], run);
      }
    }
  }
}

// Returns the index, among the elements of the tensor that it is a view of, of what lies `offset`
// bytes into a tensor.
size_t root_index(const ggml_tensor& tensor, size_t offset) {
  return (tensor.view_offs + offset) / ggml_type_size(tensor.type) *
         static_cast<size_t>(ggml_blck_size(tensor.type));
}

void convert(ggml_type type, const uint8_t* bytes, size_t count, float* values) {
  if (type == GGML_TYPE_F32) {
    std::memcpy(values, bytes, 4 * count);
  } else if (type == GGML_TYPE_I32 || type == GGML_TYPE_I64) {
    for (size_t i = 0; i < count; ++i)
      values[i] = static_cast<float>(load<int32_t>(bytes + i * ggml_type_size(type)));
  } else if (const ggml_to_float_t to_float = ggml_get_type_traits(type)->to_float) {
    to_float(bytes, values, static_cast<int64_t>(count));
  } else {
    fail(ErrorKind::kUnsupported, "the model's {} tensors cannot be read", ggml_type_name(type));
  }
}

Floats read_now(const ggml_tensor& tensor) {
  Floats values(size_of(tensor));
  if (values.empty()) return values;
  Bytes bytes(ggml_nbytes(&tensor));
  ggml_backend_tensor_get(&tensor, bytes.data(), 0, bytes.size());
  for_each_run(tensor, [&](size_t index, size_t offset, size_t count) {
    convert(tensor.type, &bytes[offset], count, &values[index]);
  });
  return values;
}

}  // namespace

Bytes stored_rows(const ggml_tensor& tensor, size_t first, size_t count) {
  Bytes bytes(count * tensor.nb[1]);
  ggml_backend_tensor_get(&tensor, bytes.data(), first * tensor.nb[1], bytes.size());
  return bytes;
}

Floats rows_of(const ggml_tensor& tensor, size_t first, size_t count) {
  Floats values(count * static_cast<size_t>(tensor.ne[0]));
  convert(tensor.type, stored_rows(tensor, first, count).data(), values.size(), values.data());
  return values;
}

bool is_computed(const ggml_tensor& tensor) { return root_of(tensor).op != GGML_OP_NONE; }

bool is_weight(const ggml_tensor& tensor) {
  ggml_backend_buffer* const buffer = root_of(tensor).buffer;
  return buffer != nullptr &&
         ggml_backend_buffer_get_usage(buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

// The graph reuses its memory, so what a derivative needs is copied while it is there.
void Tape::keep(const ggml_tensor* tensor) {
  if (tensor != nullptr && !is_weight(*tensor) && !kept_.contains(tensor))
    kept_[tensor] = read_now(*tensor);
}

void Tape::before(const ggml_tensor& node) {
  nodes_.push_back(&node);
  const auto computed = [&](int i) { return is_computed(*node.src[i]); };
  switch (node.op) {
    case GGML_OP_MUL:
      if (computed(1)) keep(node.src[0]);
      return keep(node.src[1]);
    case GGML_OP_GLU:
      keep(node.src[1]);
      return keep(node.src[0]);
    case GGML_OP_FLASH_ATTN_EXT:
      keep(node.src[3]);
      for (const int i : {1, 2}) keep(computed(i) ? node.src[i] : nullptr);
      return keep(node.src[0]);
    case GGML_OP_MUL_MAT:
    case GGML_OP_NORM:
    case GGML_OP_RMS_NORM:
    case GGML_OP_ROPE:
    case GGML_OP_SQR:
    case GGML_OP_UNARY:
      return keep(node.src[0]);
    case GGML_OP_GET_ROWS:
    case GGML_OP_SET_ROWS:
      return keep(node.src[1]);
    default:
      return;
  }
}

void Tape::after(const ggml_tensor& node) {
  if (node.op == GGML_OP_ROPE) keep(&node);
}

Floats Tape::values(const ggml_tensor& tensor) const {
  const auto found = kept_.find(&tensor);
  return found != kept_.end() ? found->second : read_now(tensor);
}

bool Tape::has_gradient(const ggml_tensor& tensor) const {
  return gradients_.contains(&root_of(tensor));
}

void Tape::add_gradient(const ggml_tensor& tensor, const Floats& gradient) {
  if (is_weight(tensor)) return;
  Floats& sums = gradients_[&root_of(tensor)];
  sums.resize(size_of(root_of(tensor)));
  for_each_run(tensor, [&](size_t index, size_t offset, size_t count) {
    float* const to = &sums[root_index(tensor, offset)];
    for (size_t i = 0; i < count; ++i) to[i] += gradient[index + i];
  });
}

Floats Tape::take_gradient(const ggml_tensor& tensor) {
  Floats& sums = gradients_.at(&root_of(tensor));
  if (tensor.view_src == nullptr) return std::move(gradients_.extract(&tensor).mapped());
  Floats gradient(size_of(tensor));
  for_each_run(tensor, [&](size_t index, size_t offset, size_t count) {
    float* const from = &sums[root_index(tensor, offset)];
    std::swap_ranges(from, from + count, &gradient[index]);
  });
  return gradient;
}

}  // namespace kvtrie
