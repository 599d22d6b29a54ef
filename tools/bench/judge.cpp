// kvtrie_judge MODEL: measures slot files as `kvtrie verify --model` does, but keeps the model and
// the reference loaded. Each line of input is a request, and gets a line of JSON:
//
//   {"reference": SLOT, "text": TEXT, "tokens": N}    the first N tokens of TEXT follow this cache
//   {"cache": SLOT}                                   compare it with the reference

#include <iostream>
#include <nlohmann/json.hpp>

#include "tools/engine/fidelity.h"

namespace kvtrie {
namespace {

class Judge {
 public:
  explicit Judge(const std::string& model)
      : options_{.model = model, .threads = static_cast<int>(runtime_.pool.threads())},
        engine_(load_engine(options_)),
        conversation_(*engine_, options_, {}) {}

  nlohmann::json answer(const nlohmann::json& request) {
    if (request.contains("reference")) {
      next_ = engine_->tokenize(request["text"].get<std::string>(), false);
      next_.resize(std::min(next_.size(), request["tokens"].get<size_t>()));
      reference_ = predictions_after(request["reference"]);
      return describe(*reference_);
    }
    return describe(predictions_after(request["cache"]));
  }

 private:
  Predictions predictions_after(const std::string& path) {
    const auto scratch = ArchiveWriter::draft(path);
    const StoredState stored =
        pack_for_measuring(*scratch, runtime_, *local_file_system().open(path, Access::kRead),
                           "cache", Rotation::kUnknown);
    restore_for_measuring(conversation_, *scratch, runtime_, stored, stored.cached_tokens,
                          next_.size());
    return conversation_.predict(next_);
  }

  // How far the token is ahead of the likeliest other one, in nats.
  static float margin(std::span<const float> log_probabilities, Token token) {
    float other = -INFINITY;
    for (size_t i = 0; i < log_probabilities.size(); ++i) {
      if (std::cmp_not_equal(i, token)) other = std::max(other, log_probabilities[i]);
    }
    return log_probabilities[token] - other;
  }

  // With, for each byte of the text, its token's margin.
  nlohmann::json describe(const Predictions& predictions) const {
    const Fidelity fidelity = compare(reference_.value(), predictions);
    std::vector<float> margins;
    for (size_t t = 0; t < next_.size(); ++t)
      margins.insert(margins.end(), engine_->text_of(next_[t], true).size(),
                     t == 0 ? 0 : margin(predictions.log_probabilities(t - 1), next_[t]));
    return {{"divergences", fidelity.divergences},
            {"top_agreement", fidelity.top_agreement},
            {"perplexity", fidelity.perplexity},
            {"reference_perplexity", fidelity.reference_perplexity},
            {"margins", margins}};
  }

  Runtime runtime_{0};
  EngineOptions options_;
  std::unique_ptr<Engine> engine_;
  Conversation conversation_;
  std::vector<Token> next_;
  std::optional<Predictions> reference_;
};

}  // namespace
}  // namespace kvtrie

int main(int count, char** words) try {
  if (count != 2) throw std::runtime_error("usage: kvtrie_judge MODEL");
  kvtrie::Judge judge(words[1]);
  for (std::string line; std::getline(std::cin, line);)
    std::cout << judge.answer(nlohmann::json::parse(line)) << '\n' << std::flush;
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
