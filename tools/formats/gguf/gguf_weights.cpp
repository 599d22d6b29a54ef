#include "tools/formats/gguf/gguf_weights.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "codec/kernels/forward.h"
#include "codec/kernels/predictor.h"
#include "format/records/limits.h"
#include "tools/formats/gguf/gguf_model.h"
#include "tools/formats/gguf/weight_types.h"

namespace kvtrie {
namespace {

struct Architecture {
  std::string_view name;
  bool pairs_halves;
  bool normalises_heads;
  uint32_t no_rope_interval;
};

// Mistral and SmolLM2 call themselves llama.
constexpr std::array<Architecture, 4> kArchitectures{{{"llama", false, false, 0},
                                                      {"qwen2", true, false, 0},
                                                      {"qwen3", true, true, 0},
                                                      {"smollm3", false, false, 4}}};
// These are GGUF's names for the tensors, in the order of Part.
constexpr std::array<std::string_view, kParts> kPartNames{
    "token_embd",  "output_norm", "output",      "attn_norm", "attn_q",   "attn_k", "attn_v",
    "attn_q_norm", "attn_k_norm", "attn_output", "ffn_norm",  "ffn_gate", "ffn_up", "ffn_down"};
constexpr uint64_t kLargestSize = 1 << 20;
// These bounds keep every RoPE angle from overflowing its phase.
constexpr float kMostRopeScale = 16;

class GgufWeights final : public ModelWeights {
 public:
  GgufWeights(const std::filesystem::path& path, const RopeOverrides& rope, FileSystem& system)
      : path_(path) {
    const GgufModel model = add_file(system.open(path, Access::kRead));
    const std::vector<std::filesystem::path> files = gguf_files(path, model.files);
    for (const std::filesystem::path& other : std::span(files).subspan(1))
      add_file(system.open(other, Access::kRead));
    read_shape(model);
    read_rope(model, rope);
    for (uint32_t layer = 0; layer < shape_.layers; ++layer) {
      for (size_t part = 0; part < kParts; ++part) find_part(static_cast<Part>(part), layer);
    }
    if (!unused_.empty()) refuse(fmt::format("it has a tensor {}", unused_.begin()->first));
  }

  const ModelShape& shape() const override { return shape_; }

  void read_rows(Part part, uint32_t layer, uint32_t first_row,
                 std::span<float> values) const override {
    read(parts_[layer * kParts + static_cast<size_t>(part)].weights, first_row, values);
  }

  std::vector<float> read_bias(Part part, uint32_t layer) const override {
    const Tensor& bias = parts_[layer * kParts + static_cast<size_t>(part)].bias;
    std::vector<float> values(bias.columns);
    if (!values.empty()) read(bias, 0, values);
    return values;
  }

 private:
  struct Tensor : GgufTensor {
    const File* file = nullptr;
  };
  struct Stored {
    Tensor weights;
    Tensor bias;
  };

  [[noreturn]] void refuse(std::string_view why) const { refuse_to_run(path_, why); }

  GgufModel add_file(std::unique_ptr<File> opened) {
    const File& file = *files_.emplace_back(std::move(opened));
    GgufModel model = read_gguf(file);
    for (auto [name, tensor] : model.tensors) {
      tensor.offset = model.data_offset + std::min(tensor.offset, file.size());
      unused_[name] = {tensor, &file};
    }
    return model;
  }

  void read_shape(const GgufModel& model) {
    const auto* const kind =
        std::ranges::find(kArchitectures, model.architecture, &Architecture::name);
    if (kind == kArchitectures.end()) {
      refuse(fmt::format("its architecture is {}, and not llama, qwen2, qwen3 or smollm3",
                         model.architecture));
    }
    if (model.number("expert_count") != 0) refuse("it has experts");
    const auto size = [&](std::string_view key, uint64_t otherwise, uint64_t multiple,
                          uint64_t most) {
      const uint64_t value = model.number(key, otherwise);
      if (value == 0 || value > most || value % multiple != 0)
        refuse(fmt::format("its {} is {}", key, value));
      return static_cast<uint32_t>(value);
    };
    shape_.layers = size("block_count", 0, 1, kMaxSectionPlanes / 2);
    shape_.width = size("embedding_length", 0, kPanel, kLargestSize);
    shape_.hidden = size("feed_forward_length", 0, kPanel, kLargestSize);
    shape_.kv_heads =
        size("attention.head_count_kv", model.number("attention.head_count"), 1, 1024);
    shape_.heads = size("attention.head_count", 0, shape_.kv_heads, 1024);
    shape_.head = size("attention.key_length", shape_.width / shape_.heads, kPanel, 1024);
    size("rope.dimension_count", shape_.head, shape_.head, shape_.head);
    const auto embedding = unused_.find("token_embd.weight");
    if (embedding == unused_.end() || embedding->second.rows - 1 >= kLargestSize)
      refuse("it has no embedding of a usual size");
    shape_.vocabulary = static_cast<uint32_t>(embedding->second.rows);
    shape_.epsilon = model.real("attention.layer_norm_rms_epsilon", 0);
    shape_.pairs_halves = kind->pairs_halves;
    shape_.normalises_heads = kind->normalises_heads;
    shape_.no_rope_interval = kind->no_rope_interval;
  }

  void read_rope(const GgufModel& model, const RopeOverrides& flags) {
    const std::string scaling = flags.scaling.value_or(model.rope_scaling);
    if (!scaling.empty() && scaling != "none" && scaling != "linear")
      refuse(fmt::format("its RoPE is scaled by {}", scaling));
    const float factor = model.real("rope.scaling.factor", model.real("rope.scale_linear", 1));
    shape_.rope_base = flags.freq_base > 0 ? flags.freq_base : model.real("rope.freq_base", 10000);
    shape_.rope_scale = scaling == "none"      ? 1
                        : flags.freq_scale > 0 ? flags.freq_scale
                                               : 1 / factor;
    shape_.rope_factors.assign(shape_.head / 2, 1);
    if (unused_.erase("rope_freqs.weight") != 0 && !model.rope_factors.empty())
      shape_.rope_factors = model.rope_factors.front();
    if (shape_.rope_factors.size() != shape_.head / 2 || shape_.rope_scale > kMostRopeScale ||
        !std::ranges::all_of(shape_.rope_factors, [](float f) { return f >= 1 / kMostRopeScale; }))
      refuse("its RoPE's factors are out of range");
  }

  Tensor take(const std::string& name, PartShape size) {
    const auto found = unused_.extract(name);
    if (!found) refuse(fmt::format("it has no tensor {}", name));
    const Tensor& tensor = found.mapped();
    const WeightType* const type = find_weight_type(tensor.type);
    if (type == nullptr) refuse(fmt::format("its {} is of ggml's type {}", name, tensor.type));
    if (tensor.columns != size.inputs || tensor.rows != size.outputs ||
        tensor.columns % type->block_values != 0)
      refuse(fmt::format("its {} has an unusual shape", name));
    if (tensor.offset + tensor.columns / type->block_values * type->block_bytes * tensor.rows >
        tensor.file->size())
      refuse("it is cut short");
    return tensor;
  }

  void find_part(Part part, uint32_t layer) {
    Stored& stored = parts_.emplace_back();
    const bool in_layer = part > Part::kOutput;
    const bool is_head_norm = part == Part::kQueryNorm || part == Part::kKeyNorm;
    if ((!in_layer && layer != 0) || (is_head_norm && !shape_.normalises_heads)) return;
    const std::string name = fmt::format("{}{}", in_layer ? fmt::format("blk.{}.", layer) : "",
                                         kPartNames[static_cast<size_t>(part)]);
    const PartShape size = shape_of(shape_, part);
    const bool is_tied = part == Part::kOutput && !unused_.contains(name + ".weight");
    stored.weights = is_tied ? parts_.front().weights : take(name + ".weight", size);
    if (size.outputs != 1 && unused_.contains(name + ".bias"))
      stored.bias = take(name + ".bias", {.inputs = size.outputs});
  }

  static void read(const Tensor& tensor, uint64_t first_row, std::span<float> values) {
    const WeightType& type = *find_weight_type(tensor.type);
    const size_t blocks = values.size() / type.block_values;
    thread_local Scratch<uint8_t> scratch;
    const ByteSpan bytes = scratch.take(blocks * type.block_bytes);
    tensor.file->read(
        tensor.offset + first_row * (tensor.columns / type.block_values) * type.block_bytes, bytes);
    for (size_t b = 0; b < blocks; ++b)
      type.widen(&bytes[b * type.block_bytes], &values[b * type.block_values]);
    for (float& value : values) value = std::fabs(value) < kLargestFitted ? value : 0;
  }

  std::filesystem::path path_;
  std::vector<std::unique_ptr<File>> files_;
  std::map<std::string, Tensor> unused_;
  ModelShape shape_;
  std::vector<Stored> parts_;  // by layer
};

}  // namespace

void refuse_to_run(const std::filesystem::path& model, std::string_view why) {
  fail(ErrorKind::kUnsupported, Remedy::kChooseCodecWithoutModel,
       "kvtrie's own forward pass cannot run {}: {}", model.string(), why);
}

std::unique_ptr<const ModelWeights> open_gguf_weights(const std::filesystem::path& path,
                                                      const RopeOverrides& rope,
                                                      FileSystem& system) {
  return std::make_unique<GgufWeights>(path, rope, system);
}

}  // namespace kvtrie
