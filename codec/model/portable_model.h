#pragma once

#include <memory>

#include "codec/bytes.h"
#include "codec/kernels/targets.h"
#include "codec/model/weights.h"
#include "codec/thread_pool.h"

namespace kvtrie {

// Rounds `values` to the finite f16 patterns that panels hold, and overwrites them.
void to_patterns(const Kernels& kernels, std::span<float> values, uint16_t* patterns);

// Holds a model's weights in the form that the kernels take. It runs on the threads of a pool,
// which must outlive it. Several passes may take turns with it, on one thread.
class PortableModel {
 public:
  // This many bytes of weights are kept in memory, which fits a 3B model. Of a larger one, the rest
  // is read again for each batch of tokens.
  static constexpr size_t kUsualKeptBytes = size_t{8} << 30;

  PortableModel(std::unique_ptr<const ModelWeights> weights, ThreadPool& pool,
                const Kernels& kernels = default_kernels(), size_t kept_bytes = kUsualKeptBytes);

  const ModelShape& shape() const { return weights_->shape(); }
  const Kernels& kernels() const { return kernels_; }
  ThreadPool& pool() { return pool_; }

  void embed(Token token, std::span<float> row) const;
  // Normalises each of `rows`, which are as long as the norm's weights.
  void normalise(Part norm, uint32_t layer, std::span<const float> rows, float* results);
  // Multiplies `rows` by the matrix. Each row of `results` has whole panels.
  void multiply(Part matrix, uint32_t layer, std::span<const float> rows, float* results);

 private:
  struct Loaded {
    Scratch<uint16_t> store;
    std::span<uint16_t> panels;
    std::vector<float> floats;  // a matrix's bias, or a norm
  };

  const Loaded& matrix(Part part, uint32_t layer);

  std::unique_ptr<const ModelWeights> weights_;
  const Kernels& kernels_;
  size_t room_bytes_;
  std::vector<Loaded> parts_;
  Loaded passing_;
  ThreadPool& pool_;
};

}  // namespace kvtrie
