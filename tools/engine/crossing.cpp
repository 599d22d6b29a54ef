#include "tools/engine/crossing.h"

#include <algorithm>
#include <cmath>

#include "tools/engine/slot_rows.h"
#include "tools/formats/cache_view.h"
#include "tools/library/token_meanings.h"

namespace kvtrie {
namespace {

// This many tokens are run at each end. `serve` checks no more than that of a restored session.
constexpr uint32_t kCheckedTokens = 32;
// Rows are converted this many at a time, which is a whole number of segments.
constexpr uint32_t kBatchTokens = 1024;

// Moves each head's first half to its even channels, as llama.cpp's converter does to the weights
// of K for some architectures.
void pair_neighbours(std::vector<float>& keys, size_t channels) {
  std::vector<float> head(channels);
  for (size_t first = 0; first < keys.size(); first += channels) {
    std::copy_n(&keys[first], channels, head.begin());
    for (size_t c = 0; c < channels / 2 * 2; ++c)
      keys[first + c] = head[c / 2 + c % 2 * (channels / 2)];
  }
}

class Crossing {
 public:
  Crossing(StoredSession source, ModelRunner& runner, const CrossingRequest& request)
      : archive_(std::move(source.archive)),
        reader_(*archive_, runner.runtime()),
        view_(reader_, std::move(source.session)),
        runner_(runner),
        request_(request),
        layers_(view_.layers()),
        tokens_(reader_.read_tokens(view_.session())) {}

  CrossingReport run(Repository& repository, const IngestPolicy& policy) {
    check_source();
    check_vocabulary();
    runner_.check_length(tokens_.size(), owner());
    Conversation& conversation = runner_.conversation();
    conversation.start(length(), nullptr);
    const FloatPlanes own_first = compute_first_rows();
    check_first_rows(own_first);

    SlotRows slot(sample_, tokens_);
    // The model codec runs its model from the start for each read.
    const uint32_t step = info().decodes_with_model() ? length() : kBatchTokens;
    for (uint32_t first = 0; first < length(); first += step)
      slot.set(first, source_rows(first, std::min(step, length() - first)));
    slot.set(0, own_first);
    check_last_rows(slot, own_first);
    conversation.engine().rest();

    const MemorySource file(slot.file());
    const ModelIdentity& from = info().identity;
    const bool is_spoilt = info().has_lossy_past() || rows_coarseness_ == Coarseness::kCoarse;
    const NewSession session{
        .name = request_.name,
        .bytes = &file,
        .labels = {{kCrossedFromLabel, info().name},
                   {kCrossedModelLabel,
                    from.is_known() ? fmt::format("{} ({})", from.name, to_hex(from.weights))
                                    : "not recorded"}},
        .origin = is_spoilt ? Origin::kContinued : Origin::kImported,
        .rope_factors = conversation.rope_factors()};
    report_.stored = repository.add({&session, 1}, policy);
    return report_;
  }

 private:
  const SessionInfo& info() const { return view_.session().info; }
  std::string owner() const { return "'" + info().name + "'"; }
  uint32_t length() const { return static_cast<uint32_t>(tokens_.size()); }
  size_t key_channels(size_t layer) const { return layers_[layer].tensors[0].channels; }

  [[noreturn]] void refuse(ErrorKind kind, std::string_view why) const {
    fail(kind, "{} cannot cross to {}: {}", owner(), runner_.model().settings().path.value_or(""),
         why);
  }

  Coarseness coarseness() const {
    return std::max({coarseness_of_weights(runner_.model().header().value()), rows_coarseness_,
                     request_.has_quantised_weights ? Coarseness::kCoarse : Coarseness::kFloat});
  }

  void check_source() {
    constexpr ErrorKind kKind = ErrorKind::kUnsupported;
    if (!view_.states().empty()) refuse(kKind, "it has a recurrent state");
    if (info().origin == Origin::kShifted) refuse(kKind, "its context may have been shifted");
    if (!view_.doubt().empty()) refuse(kKind, view_.doubt());
    const size_t rows = layers_.front().positions.size();
    for (const ViewLayer& layer : layers_) {
      if (rows == 0 || layer.positions.size() != rows ||
          std::cmp_not_equal(layer.positions.back(), rows - 1))
        refuse(kKind,
               "its sliding window has dropped rows; save it from a cache with whole windows");
      if (layer.tensors[1].channels == 0) refuse(kKind, "it is an MLA cache, with no V");
    }
    if (tokens_.size() < rows) refuse(kKind, "its tokens were never recorded");
    tokens_.resize(rows);
    for (const Section& section : view_.session().layout.sections) {
      for (const Plane& plane : section.planes) {
        if (plane.role == PlaneRole::kOther) continue;
        // mlx-lm's quantised rows are plain bytes.
        const ElementType type = plane.shape.type;
        rows_coarseness_ = std::max(
            rows_coarseness_, is_numeric(type) ? coarseness_of_rows(type) : Coarseness::kCoarse);
      }
    }
  }

  void check_vocabulary() const {
    const ModelSpec& model = runner_.model();
    model.require_gguf();
    if (request_.tokenizer)
      return check_same_meanings(tokens_, read_tokenizer(*request_.tokenizer), model, owner());
    Vocabularies vocabularies(*archive_);
    const Vocabulary* const vocabulary = vocabularies.of(info().identity);
    if (vocabulary == nullptr)
      refuse(ErrorKind::kInvalidArgument,
             "the archive does not have its model's vocabulary, so give that model's tokenizer");
    check_same_meanings(tokens_, *vocabulary, model, owner());
  }

  // Returns the engine's rows for the first tokens, and learns its layout from them.
  FloatPlanes compute_first_rows() {
    const uint32_t count = std::min(length(), kCheckedTokens);
    runner_.conversation().append(std::span(tokens_).first(count), [](size_t) {});
    const ByteView file = runner_.conversation().save();
    sample_ = read_llama_state(MemorySource(file)).state.value_or(LlamaState());
    check_layout();
    return last_rows_of(file, count);
  }

  // llama.cpp saves the layers that see every token first, and then those of a sliding window.
  void order_as_engine(std::vector<ViewLayer>& layers) const {
    if (sample_.body.size() > 1)
      std::ranges::stable_partition(layers, std::logical_not(), &ViewLayer::sliding);
  }

  void check_layout() {
    const size_t most_sections = runner_.engine().window() != 0 ? 2 : 1;
    const auto is_plain = [](const LlamaSection& section) {
      return !section.recurrent && section.groups.size() == 1 &&
             section.groups.front().keys.size() == section.groups.front().values.size();
    };
    if (sample_.first_attention() == nullptr || sample_.body.size() > most_sections ||
        !std::ranges::all_of(sample_.body, is_plain))
      refuse(ErrorKind::kUnsupported, "that model has a recurrent state, an indexer or MLA");
    std::vector<uint64_t> widths;
    for (const LlamaSection& section : sample_.body) {
      const CellGroup& group = section.groups.front();
      if (sample_.is_quantised() || group.rotation.value_or(RotationSizes()) != RotationSizes())
        refuse(ErrorKind::kUnsupported, "only a cache of f16, bf16 or f32 can be made");
      const Section rows = section_of(group);
      for (const Plane& plane : rows.planes) widths.push_back(plane.shape.width());
    }
    if (widths.size() != 2 * layers_.size()) {
      refuse(ErrorKind::kModelMismatch,
             fmt::format("it has {} layers, and that model {}", layers_.size(), widths.size() / 2));
    }
    order_as_engine(layers_);
    for (size_t p = 0; p < widths.size(); ++p) {
      const ViewTensor& tensor = layers_[p / 2].tensors[p % 2];
      if (widths[p] != uint64_t{tensor.heads} * tensor.channels)
        refuse(ErrorKind::kModelMismatch, "that model's rows have another width");
    }
  }

  // Returns the session's rows, with K in the engine's order once that is known.
  FloatPlanes source_rows(uint32_t first, uint32_t count) const {
    std::vector<ViewLayer> layers = view_.layers(first, first + count);
    order_as_engine(layers);
    uint64_t size_bytes = 0;
    for (ViewLayer& layer : layers) {
      for (ViewTensor& tensor : layer.tensors)
        tensor.offset = std::exchange(size_bytes, size_bytes + tensor.size_bytes(count));
    }
    Bytes bytes(size_bytes);
    MemorySink sink(bytes);
    view_.read(layers, sink);
    FloatPlanes planes;
    for (size_t p = 0; p < 2 * layers.size(); ++p) {
      const ViewTensor& tensor = layers[p / 2].tensors[p % 2];
      const std::vector<float> by_head =
          widen(tensor.type, ByteView(bytes).subspan(tensor.offset, tensor.size_bytes(count)));
      if (!std::ranges::all_of(by_head, [](float value) { return std::isfinite(value); }))
        refuse(ErrorKind::kUnsupported, "it has values that are not finite");
      std::vector<float>& plane = planes.emplace_back(by_head.size());
      for (size_t row = 0; row < size_t{tensor.heads} * count; ++row) {
        std::copy_n(&by_head[row * tensor.channels], tensor.channels,
                    &plane[(row % count * tensor.heads + row / count) * tensor.channels]);
      }
      if (p % 2 == 0 && report_.reordered_keys) pair_neighbours(plane, tensor.channels);
    }
    return planes;
  }

  void check_first_rows(FloatPlanes own) {
    const uint32_t computed = std::min(length(), kCheckedTokens);
    // Lossy rows may be far off where the model does not care, but their first few are exact.
    const uint32_t count = info().has_lossy_past() ? std::min(computed, kSinkRows) : computed;
    for (std::vector<float>& plane : own) plane.resize(plane.size() / computed * count);
    FloatPlanes rows = source_rows(0, count);
    const RowErrors as_they_are = compare_rows(rows, own);
    for (size_t layer = 0; layer < layers_.size(); ++layer)
      pair_neighbours(rows[2 * layer], key_channels(layer));
    const RowErrors reordered = compare_rows(rows, own);
    report_.reordered_keys = reordered.mean < as_they_are.mean;
    report_.first_rows = report_.reordered_keys ? reordered : as_they_are;
    require_agreement(report_.first_rows, "first");
  }

  void check_last_rows(const SlotRows& slot, const FloatPlanes& own_first) {
    const uint32_t first = length() <= kCheckedTokens ? 0 : length() - kCheckedTokens;
    const uint32_t count = length() - first;
    const FloatPlanes own = first == 0 ? own_first : compute_last_rows(slot, first);
    const FloatPlanes rows = source_rows(first, count);
    // A section's first K has the least rounding in it. A window may have a RoPE of its own.
    const size_t turned = runner_.model().header().value().number("rope.dimension_count", SIZE_MAX);
    for (const size_t layer : {size_t{0}, sample_.body.front().groups.front().keys.size()}) {
      if (layer == layers_.size()) continue;
      const double angle = rope_angle(rows[2 * layer], own[2 * layer], key_channels(layer), turned);
      report_.rope_angle = std::max(angle, report_.rope_angle);
    }
    if (!(report_.rope_angle <= most_rope_angle(coarseness(), info().has_lossy_past()))) {
      refuse(ErrorKind::kModelMismatch,
             fmt::format("its last keys are turned {:.2f} radians from those that this model "
                         "computes, so one of the two has another RoPE base or scaling",
                         report_.rope_angle));
    }
    report_.last_rows = compare_rows(rows, own);
    if (!info().has_lossy_past()) require_agreement(report_.last_rows, "last");
  }

  FloatPlanes compute_last_rows(const SlotRows& slot, uint32_t first) {
    Conversation& conversation = runner_.conversation();
    // A server restores no window that has not yet moved, so it goes on from the first tokens.
    if (first >= conversation.least_trial_tokens()) {
      SlotRows before(sample_, std::span(tokens_).first(first), conversation.engine().window() + 2);
      before.copy_from(slot);
      conversation.load_trial(before.file());
    }
    conversation.append(std::span(tokens_).subspan(conversation.tokens().size()), [](size_t) {});
    return last_rows_of(conversation.save(), length() - first);
  }

  void require_agreement(const RowErrors& errors, std::string_view which) const {
    if (errors.are_within(coarseness())) return;
    refuse(ErrorKind::kModelMismatch,
           fmt::format("its {} rows are {:.0f}% off those that this model computes, and {:.0f}% in "
                       "one layer, so the two have other weights or another RoPE",
                       which, 100 * errors.mean, 100 * errors.worst));
  }

  std::shared_ptr<Archive> archive_;
  SessionReader reader_;
  CacheView view_;
  ModelRunner& runner_;
  const CrossingRequest& request_;
  std::vector<ViewLayer> layers_;
  std::vector<Token> tokens_;
  Coarseness rows_coarseness_ = Coarseness::kFloat;
  LlamaState sample_;
  CrossingReport report_;
};

}  // namespace

CrossingReport cross_session(Repository& repository, ModelRunner& runner,
                             const CrossingRequest& request, const IngestPolicy& policy) {
  check_new_name(request.name);
  if (request.name == request.source)
    fail(ErrorKind::kInvalidArgument, "the new session needs another name than '{}'", request.name);
  return Crossing(repository.session(request.source, ModelSpec()), runner, request)
      .run(repository, policy);
}

}  // namespace kvtrie
