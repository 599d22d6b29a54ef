#include "tools/formats/llama/slot_conversion.h"

#include <algorithm>

namespace kvtrie {
namespace {

constexpr uint32_t kFirstVersionWithRotation = 4;

[[noreturn]] void refuse(const StoredState& stored, std::string_view why,
                         Remedy remedy = Remedy::kNone, ErrorKind kind = ErrorKind::kUnsupported) {
  fail(kind, remedy, "'{}' cannot be converted: {}", stored.session.info.name, why);
}

// A server loads a cache of another rotation without a word, unless its files record theirs.
class RotationRule {
 public:
  RotationRule(const StoredState& stored, const SlotConversion& conversion)
      : stored_(stored),
        told_(conversion.rotation),
        source_(stored.session.info.identity.rotation),
        kv_heads_(conversion.kv_heads != 0 ? conversion.kv_heads
                                           : stored.session.info.identity.kv_heads) {
    if (source_ == Rotation::kUnknown) source_ = told_;
    if (stored.state.is_quantised() && told_ != Rotation::kUnknown && told_ != source_)
      refuse(stored, "it is recorded with another rotation than the one given",
             Remedy::kLeaveOutRotation, ErrorKind::kModelMismatch);
  }

  // Returns the sizes of the transforms, for a file that records them. `target` has the server's
  // own, if they are known.
  RotationSizes sizes(const CellGroup& group, std::optional<RotationSizes> target) const {
    if (group.rotation) return *group.rotation;
    if (!stored_.state.is_quantised() || never_rotates(group) || known() == Rotation::kOff)
      return {};
    if (kv_heads_ != 0) return usual_rotation(group, kv_heads_);
    if (target && *target != RotationSizes()) return *target;
    refuse(stored_, "the size of its rotation follows from that of a head", Remedy::kGiveHeads);
  }

  // Checks the rotation for a file that does not record it.
  void check_unrecorded(const CellGroup& group) const {
    if (!stored_.state.is_quantised()) {
      if (group.rotation.value_or(RotationSizes()) == RotationSizes()) return;
      refuse(stored_,
             "its rows are rotated though they are not quantised, which only version 4 records");
    }
    if (never_rotates(group) || known() == Rotation::kOn || told_ == Rotation::kOff) return;
    refuse(stored_,
           "its rotation is off, and a server since build 8619 would load it and reply wrongly",
           Remedy::kGiveRotationOff);
  }

 private:
  bool never_rotates(const CellGroup& group) const {
    return kv_heads_ != 0 && usual_rotation(group, kv_heads_) == RotationSizes();
  }

  Rotation known() const {
    if (source_ != Rotation::kUnknown) return source_;
    refuse(stored_, "it is quantised, and its rotation was never recorded", Remedy::kGiveRotation);
  }

  const StoredState& stored_;
  Rotation told_;
  Rotation source_;
  uint32_t kv_heads_;
};

SlotDialect dialect_for(const StoredState& stored, const SlotConversion& conversion) {
  const LlamaState& like = conversion.sample ? *conversion.sample : stored.state;
  SlotDialect dialect = SlotDialect::of(like);
  LlamaBody& body = dialect.engine.body;
  // An empty slot shows only its version and its streams.
  if (body.front().groups.empty()) {
    body = stored.state.body;
    for (LlamaSection& section : body)
      section.streams = section.recurrent ? 0 : like.body.front().streams;
  }
  check_convertible(stored, body);
  dialect.version = conversion.version.value_or(dialect.version);
  dialect.packed_tokens = dialect.packed_tokens && dialect.version >= like.sequence_version();
  dialect.with_checkpoints = dialect.version >= kFirstVersionWithRotation;
  const bool moves = conversion.sample || dialect.version != stored.state.sequence_version();
  const RotationRule rule(stored, conversion);
  for (size_t s = 0; s < body.size(); ++s) {
    LlamaSection& section = body[s];
    CellGroup& group = section.groups.front();
    const CellGroup& from = stored.state.body[s].groups.front();
    if (section.recurrent) {
      if (dialect.version == 2 && !std::ranges::all_of(from.keys, &TensorRecord::typed))
        refuse(stored, "version 2 has no place for a part of its recurrent state");
      continue;
    }
    if (conversion.version) section.streams = std::max(section.streams, 1U);
    section.streams = conversion.streams.value_or(section.streams);
    if (section.extra_words != 0) section.extra_words = dialect.version == 2 ? 2 : 3;
    group.values_transposed = conversion.transposed.value_or(group.values_transposed);
    if (group.values_transposed && !group.values.empty() && is_quantised(group.values[0].type))
      refuse(stored, "a quantised V cannot be transposed; such a cache needs flash attention");
    if (dialect.version < kFirstVersionWithRotation) {
      if (moves) rule.check_unrecorded(from);
      group.rotation.reset();
      continue;
    }
    const RotationSizes sizes = rule.sizes(from, group.rotation);
    if (group.rotation.value_or(sizes) != sizes)
      refuse(stored, "the server has another rotation of K and V", Remedy::kNone,
             ErrorKind::kModelMismatch);
    group.rotation = sizes;
  }
  return dialect;
}

uint32_t tokens_for(const StoredState& stored, const SlotConversion& conversion) {
  const uint32_t tokens = conversion.tokens.value_or(stored.cached_tokens);
  if (tokens > stored.cached_tokens) {
    refuse(stored, fmt::format("it has only {} tokens", stored.cached_tokens),
           Remedy::kShortenPrefix, ErrorKind::kInvalidArgument);
  }
  const uint32_t possible = stored.restorable(tokens, conversion.window);
  if (possible == tokens) return tokens;
  const bool recurrent = std::ranges::any_of(stored.state.body, &LlamaSection::recurrent);
  const std::string cause = fmt::format("its {} {} tokens",
                                        recurrent ? "recurrent state cannot be rewound to"
                                                  : "sliding window no longer holds the cells for",
                                        tokens);
  if (possible != 0)
    refuse(stored,
           fmt::format("{}; a prefix of {} is the nearest below that works", cause, possible));
  if (recurrent || conversion.window != 0) refuse(stored, cause + "; take all of it");
  refuse(stored, cause + ", as far as can be told without its model", Remedy::kGiveModel);
}

}  // namespace

void convert_slot(SessionReader& reader, const StoredState& stored,
                  const SlotConversion& conversion, const OpenSink& open) {
  if (stored.cached_tokens == 0) refuse(stored, "it is empty");
  const SlotDialect dialect = dialect_for(stored, conversion);
  const uint32_t tokens = tokens_for(stored, conversion);
  if (tokens == stored.tokens.size() && dialect.describes(stored.state)) {
    reader.unpack(stored.session, open(stored.session.info.source_bytes));
  } else {
    write_slot_file(reader, stored, tokens, dialect, open);
  }
}

}  // namespace kvtrie
