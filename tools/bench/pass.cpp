// kvtrie_pass MODEL TEXT_FILE [ROUNDS]: runs the text through llama.cpp and through the portable
// pass, and prints as JSON how long each took, and how far apart their K, V and logits are. Those
// are compared on the last 64 tokens, which are not timed. Errors are relative, as roots of mean
// squares.

#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>

#include "codec/model/forward_pass.h"
#include "codec/predict/float_rows.h"
#include "format/records/row_io.h"
#include "tools/engine/conversation.h"
#include "tools/engine/stopwatch.h"
#include "tools/formats/cache_format.h"
#include "tools/formats/gguf/gguf_weights.h"

namespace kvtrie {
namespace {

constexpr size_t kComparedTokens = 64;

class Difference {
 public:
  void add(std::span<const float> theirs, const float* ours) {
    for (const double value : theirs) {
      squares_ += value * value;
      errors_ += std::pow(value - *ours++, 2);
    }
  }
  double relative() const { return std::sqrt(errors_ / squares_); }

 private:
  double squares_ = 0;
  double errors_ = 0;
};

// The pass attends to its own rows, so its errors add up as they do for the `tokens` codec.
double cache_error(ForwardPass& pass, std::span<const Token> tokens, uint32_t position,
                   const Source& file) {
  const Section section = import_file(file).layout.sections.at(1);
  FloatRows floats(default_kernels());
  Difference difference;
  pass.begin(tokens, position);
  for (uint32_t layer = 0; layer < pass.model().shape().layers; ++layer) {
    const ForwardPass::LayerRows rows = pass.next_layer();
    for (const size_t p : {0U, 1U}) {
      const Plane& plane = section.planes.at(2 * layer + p);
      Bytes row(plane.shape.row_bytes);
      std::vector<float> values(plane.shape.width());
      for (uint32_t r = 0; r < tokens.size(); ++r) {
        gather_rows(file, section, plane, position + r, row);
        floats.widen(plane.shape, row.data(), values.data());
        difference.add(values, &(p == 0 ? rows.keys : rows.values)[r * values.size()]);
      }
    }
    pass.attention().put_keys(layer, position, rows.keys);
    pass.attention().put_values(layer, position, rows.values);
  }
  return difference.relative();
}

nlohmann::json compare_passes(const std::string& path, const std::string& text, int rounds) {
  const size_t threads = default_threads();
  const EngineOptions options{.model = path, .threads = static_cast<int>(threads)};
  const std::unique_ptr<Engine> engine = load_engine(options);
  Conversation conversation(*engine, options, {});
  const std::vector<Token> all = engine->tokenize(text, true);
  if (all.size() <= kComparedTokens) throw std::runtime_error("the text is too short");
  const auto position = static_cast<uint32_t>(all.size() - kComparedTokens);
  const std::span<const Token> last = std::span(all).subspan(position);

  nlohmann::json result{{"tokens", position}};
  for (int round = 0; round < rounds; ++round) {
    conversation.start(static_cast<uint32_t>(all.size()), nullptr);
    result["prefill_seconds"].push_back(
        seconds_for([&] { conversation.append(std::span(all).first(position), [](size_t) {}); }));
    engine->rest();
    ThreadPool pool(threads);
    PortableModel model(open_gguf_weights(path), pool);
    ForwardPass pass(model);
    result["pass_seconds"].push_back(seconds_for([&] {
      for (uint32_t first = 0; first < position; first += kMaxBlockRows)
        pass.run(std::span(all).subspan(first, std::min(kMaxBlockRows, position - first)), first);
    }));
    if (round != 0) continue;
    const std::vector<float> theirs = conversation.logits_after(last);
    result["cache_error"] = cache_error(pass, last, position, MemorySource(conversation.save()));
    pass.run(last, position);
    Difference difference;
    for (size_t t = 0, width = engine->vocabulary(); t < last.size(); ++t)
      difference.add(std::span(theirs).subspan(t * width, width), pass.logits(t, 1).data());
    result["logit_error"] = difference.relative();
  }
  return result;
}

}  // namespace
}  // namespace kvtrie

int main(int count, char** words) try {
  if (count != 3 && count != 4)
    throw std::runtime_error("usage: kvtrie_pass MODEL TEXT_FILE [ROUNDS]");
  std::cout << kvtrie::compare_passes(words[1], kvtrie::read_text_file(words[2]),
                                      count == 4 ? std::stoi(words[3]) : 1)
            << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
