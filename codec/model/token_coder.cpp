#include "codec/model/token_coder.h"

#include <algorithm>
#include <ranges>

#include "codec/byte_reader.h"
#include "codec/byte_writer.h"
#include "codec/float_environment.h"
#include "codec/model/forward_pass.h"

namespace kvtrie {
namespace {

// With 31 bits, giving every token one slot costs a 50,000-token vocabulary 0.00003 bits a token.
constexpr int kSlotBits = 31;
constexpr uint64_t kSlots = uint64_t{1} << kSlotBits;
constexpr uint64_t kLowestTokenState = uint64_t{1} << 55;
constexpr size_t kBatchTokens = 480;
constexpr size_t kLogitRows = 60;

struct Range {
  Token token = 0;
  uint64_t start = 0;
  uint64_t frequency = 0;
};

// This holds each token's range of slots at one position.
class Distribution {
 public:
  // It overwrites the logits, which must outlive it.
  Distribution(const PortableModel& model, float* logits)
      : weights_(logits, model.shape().vocabulary) {
    model.kernels().forward.exponentiate(logits, weights_.size());
    uint64_t total = 1;
    for (const float weight : weights_) total += whole(weight);
    factor_ = ((kSlots - weights_.size()) << 30) / total;
  }

  // Returns the first range that `is_wanted`, or else one with no slots.
  template <class Test>
  Range find(const Test& is_wanted) const {
    Range range;
    for (const float weight : weights_) {
      range.frequency = 1 + (whole(weight) * factor_ >> 30);
      if (is_wanted(range)) return range;
      range.start += range.frequency;
      ++range.token;
    }
    return {};
  }

 private:
  static uint64_t whole(float weight) {
    return static_cast<uint32_t>(static_cast<int32_t>(weight * 0x1p30F));
  }

  std::span<const float> weights_;
  uint64_t factor_ = 0;
};

// `range_of` gets a slot and the tokens so far.
template <class RangeOf>
std::vector<Token> read_code(ByteView coded, size_t count, uint32_t vocabulary,
                             const RangeOf& range_of) {
  ByteReader in(coded, "a code of tokens");
  std::vector<Token> tokens{static_cast<Token>(in.bounded(vocabulary - 1, "first token"))};
  uint64_t state = in.u64();
  if (state < kLowestTokenState || state >> 63 != 0) in.corrupt("its state is out of range");
  while (tokens.size() < count) {
    const uint64_t slot = state % kSlots;
    const Range range = range_of(slot, tokens);
    if (slot - range.start >= range.frequency) in.corrupt("a slot belongs to no token");
    tokens.push_back(range.token);
    state = (state >> kSlotBits) * range.frequency + slot - range.start;
    while (state < kLowestTokenState) state = state << 8 | in.u8();
  }
  in.finish();
  if (state != kLowestTokenState) in.corrupt("it does not end where it began");
  return tokens;
}

Bytes write_code(Token first, std::span<const Range> ranges) {
  Bytes backwards;
  uint64_t state = kLowestTokenState;
  for (const Range& range : std::views::reverse(ranges)) {
    for (; state >= range.frequency << (63 - kSlotBits); state >>= 8)
      backwards.push_back(static_cast<uint8_t>(state));
    state = (state / range.frequency << kSlotBits) + state % range.frequency + range.start;
  }
  Bytes coded;
  ByteWriter out(coded);
  out.varint(static_cast<uint64_t>(first));
  out.u64(state);
  coded.insert(coded.end(), backwards.rbegin(), backwards.rend());
  return coded;
}

}  // namespace

Bytes encode_tokens(PortableModel& model, std::span<const Token> tokens,
                    const TokenObserver& on_tokens) {
  const DefaultFloatEnvironment environment;
  ForwardPass pass(model);
  std::vector<Range> ranges(tokens.size() - 1);
  for (size_t position = 0; position < ranges.size(); position += kBatchTokens) {
    const size_t batch = std::min(kBatchTokens, ranges.size() - position);
    pass.run(tokens.subspan(position, batch), static_cast<uint32_t>(position));
    for (size_t first = 0; first < batch; first += kLogitRows) {
      const size_t count = std::min(kLogitRows, batch - first);
      const std::span<float> logits = pass.logits(first, count);
      model.pool().run(count, [&](size_t r, size_t) {
        const size_t at = position + first + r;
        ranges[at] =
            Distribution(model, &logits[r * (logits.size() / count)]).find([&](const Range& range) {
              return range.token == tokens[at + 1];
            });
      });
      on_tokens(count);
    }
  }
  Bytes coded = write_code(tokens.front(), ranges);
  read_code(coded, tokens.size(), model.shape().vocabulary,
            [&](uint64_t, std::span<const Token> known) { return ranges[known.size() - 1]; });
  return coded;
}

std::vector<Token> decode_tokens(PortableModel& model, ByteView coded, size_t count,
                                 const TokenObserver& on_tokens) {
  const DefaultFloatEnvironment environment;
  ForwardPass pass(model);
  return read_code(
      coded, count, model.shape().vocabulary, [&](uint64_t slot, std::span<const Token> known) {
        pass.run(known.last(1), static_cast<uint32_t>(known.size() - 1));
        on_tokens(1);
        return Distribution(model, pass.logits(0, 1).data()).find([&](const Range& range) {
          return slot < range.start + range.frequency;
        });
      });
}

}  // namespace kvtrie
