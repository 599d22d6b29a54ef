#include <catch2/generators/catch_generators.hpp>
#include <cfenv>
#include <cmath>
#include <random>

#include "codec/model/token_coder.h"
#include "tests/support/checks.h"
#include "tests/support/models.h"

namespace kvtrie::test {
namespace {

void unobserved(size_t /*tokens*/) {}

Bytes logits_of(PortableModel& model, std::span<const Token> tokens, size_t batch) {
  ForwardPass pass(model);
  Bytes all;
  for (size_t first = 0; first < tokens.size(); first += batch) {
    const size_t count = std::min(batch, tokens.size() - first);
    pass.run(tokens.subspan(first, count), static_cast<uint32_t>(first));
    std::ranges::copy(bytes_of(pass.logits(0, count)), std::back_inserter(all));
  }
  return all;
}

double cross_entropy_bits(PortableModel& model, std::span<const Token> tokens) {
  ForwardPass pass(model);
  pass.run(tokens, 0);
  double nats = 0;
  for (size_t t = 0; t + 1 < tokens.size(); ++t) {
    const std::span<const float> logits = pass.logits(t, 1).first(model.shape().vocabulary);
    double total = 0;
    for (const double logit : logits) total += std::exp(logit);
    nats += std::log(total) - logits[tokens[t + 1]];
  }
  return nats / std::log(2);
}

TEST_CASE("the pass gives equal bits on every target, thread count and batch size", "[threads]") {
  ModelShape shape = small_shape();
  if (GENERATE(false, true)) {
    shape.kv_heads = 3;
    shape.normalises_heads = shape.pairs_halves = false;
  }
  const std::vector<Token> tokens = made_up_text(131, 1);
  ThreadPool plain_pool(1);
  PortableModel plain(made_up_weights(shape), plain_pool, all_kernels().back());
  const Bytes expected = logits_of(plain, tokens, tokens.size());
  size_t threads = 0;
  for (const Kernels& kernels : all_kernels()) {
    ThreadPool pool(threads++ % 3 + 1);
    PortableModel model(made_up_weights(shape), pool, kernels);
    for (const size_t batch : {1U, 2U, 5U, 7U, 33U, 64U}) {
      INFO(kernels.target << " in batches of " << batch);
      REQUIRE((logits_of(model, tokens, batch) == expected));
    }
  }
  ThreadPool too_large_pool(2);
  PortableModel too_large(made_up_weights(shape), too_large_pool, default_kernels(), 30'000);
  std::fesetround(FE_UPWARD);
  const Bytes found = logits_of(too_large, tokens, 50);
  std::fesetround(FE_TONEAREST);
  CHECK((found == expected));
}

TEST_CASE("exponentials are accurate, and equal on every target even for NaN") {
  std::mt19937 random(1);
  for (size_t count = 1; count <= 100; ++count) {
    std::vector<float> scores(panels_for(count) * kPanel);
    for (float& score : scores) score = static_cast<float>(random() % 30'000) / 1000;
    const bool odd = count % 3 == 0;
    if (odd) scores[random() % count] = std::array{NAN, INFINITY, -INFINITY}[count / 3 % 3];
    std::vector<float> expected = scores;
    const Exponentials sums = all_kernels().back().forward.exponentiate(expected.data(), count);
    for (size_t i = 0; i < scores.size() && !odd; ++i) {
      const double truth = i < count ? std::exp(double{scores[i]} - sums.top) : 0;
      REQUIRE(std::fabs(expected[i] - truth) <= 1e-5 * truth);
    }
    for (const Kernels& kernels : all_kernels()) {
      std::vector<float> found = scores;
      REQUIRE(kernels.forward.exponentiate(found.data(), count).sum == sums.sum);
      REQUIRE(found == expected);
    }
  }
}

TEST_CASE("coded tokens come back, and take their cross-entropy and ten bytes") {
  ThreadPool writer_pool(2);
  PortableModel writer(made_up_weights(), writer_pool);
  ThreadPool reader_pool(1);
  PortableModel reader(made_up_weights(), reader_pool, all_kernels().back());
  for (const size_t count : {1U, 2U, 61U, 500U}) {
    const std::vector<Token> tokens = made_up_text(count, count);
    const Bytes coded = encode_tokens(writer, tokens, unobserved);
    CHECK(decode_tokens(reader, coded, count, unobserved) == tokens);
    CHECK(std::fabs(static_cast<double>(coded.size()) - cross_entropy_bits(writer, tokens) / 8 -
                    9.2) < 1.3);
  }
}

TEST_CASE("tokens come back from a model whose numbers overflow") {
  ThreadPool pool(1);
  PortableModel model(made_up_weights(small_shape(), 1, true), pool);
  const std::vector<Token> tokens = made_up_text(40, 1);
  CHECK(decode_tokens(model, encode_tokens(model, tokens, unobserved), 40, unobserved) == tokens);
}

TEST_CASE("a damaged code of tokens, or another model, is noticed") {
  ThreadPool pool(1);
  PortableModel model(made_up_weights(), pool);
  ThreadPool other_pool(1);
  PortableModel other(made_up_weights(small_shape(), 2), other_pool);
  const std::vector<Token> tokens = made_up_text(12, 1);
  const Bytes coded = encode_tokens(model, tokens, unobserved);
  const auto is_noticed = [&](PortableModel& used, ByteView bytes) {
    std::vector<Token> found;
    return !survives_damage([&] { found = decode_tokens(used, bytes, 12, unobserved); }) ||
           found != tokens;
  };
  CHECK(is_noticed(other, coded));
  for (size_t at = 0; at < coded.size(); ++at) {
    Bytes flipped = coded;
    flipped[at] ^= 1 << at % 8;
    CHECK(is_noticed(model, flipped));
    CHECK(is_noticed(model, ByteView(coded).first(at)));
  }
}

TEST_CASE("a pool passes an error on, and works afterwards", "[threads]") {
  ThreadPool pool(3);
  CHECK(error_of([&] {
          pool.run(100, [](size_t i, size_t) {
            if (i == 50) fail(ErrorKind::kIo, "unreadable");
          });
        }) == ErrorKind::kIo);
  pool.stop();
  std::vector<int> visits(64);
  for (int round = 0; round < 200; ++round) pool.run(64, [&](size_t i, size_t) { ++visits[i]; });
  CHECK(visits == std::vector(64, 200));
}

TEST_CASE("a job may start a round of its own", "[threads]") {
  ThreadPool pool(3);
  std::atomic<int> visits = 0;
  pool.run(8, [&](size_t, size_t) { pool.run(8, [&](size_t, size_t) { ++visits; }); });
  CHECK(visits == 64);
}

}  // namespace
}  // namespace kvtrie::test
