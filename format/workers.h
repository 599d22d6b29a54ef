#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "codec/block_decoder.h"
#include "codec/block_encoder.h"
#include "codec/lossy/lossy_coder.h"
#include "codec/model/portable_model.h"
#include "format/session.h"

namespace kvtrie {

// One thread's codecs and buffers. Memory follows the size of a block, never that of a file.
class Workspace {
 public:
  explicit Workspace(const Kernels& used)
      : kernels(used), encoder(used), decoder(used), lossy(used) {}

  // Further ones, for decoding a base, and the segments that a new one is made from.
  Workspace& for_base() { return other(base_); }
  Workspace& for_source() { return other(source_); }

  const Kernels& kernels;
  BlockEncoder encoder;
  BlockDecoder decoder;
  LossyCoder lossy;
  LayerHistory encoder_history;
  LayerHistory decoder_history;
  Scratch<uint8_t> content;
  Scratch<uint8_t> coded;
  Scratch<uint8_t> decoded;

 private:
  Workspace& other(std::unique_ptr<Workspace>& space) {
    if (!space) space = std::make_unique<Workspace>(kernels);
    return *space;
  }

  std::unique_ptr<Workspace> base_;
  std::unique_ptr<Workspace> source_;
};

// A model that is at hand. Its weights are opened only if they are needed.
struct ModelSource {
  ModelIdentity identity;
  std::function<std::unique_ptr<const ModelWeights>()> open;
};

// The threads that code blocks, and the model that they may run.
class Workers {
 public:
  // Hears of each batch of source bytes done, on any thread. It stops the work by throwing.
  using Observer = std::function<void(uint64_t bytes)>;

  // 0 threads means one for each core, up to 16.
  explicit Workers(size_t threads = 1, const Kernels& kernels = default_kernels());

  void set_observer(Observer observer) { observer_ = std::move(observer); }
  void advance(uint64_t bytes) const;
  size_t threads() const { return spaces_.size(); }

  void set_model(ModelSource source);
  bool has_model(const ModelIdentity& identity) const;
  // Both throw, naming the session's model, unless that is at hand. Any will do for one whose model
  // was never recorded.
  void require_model(const SessionInfo& info) const;
  PortableModel& model_for(const SessionInfo& info);

  // Runs job(0) to job(count - 1), and rethrows the first error once all threads have stopped.
  void run(size_t count, const std::function<void(size_t, Workspace&)>& job);

 private:
  Workspace& space(size_t thread);

  const Kernels* kernels_;
  std::vector<std::unique_ptr<Workspace>> spaces_;
  Observer observer_;
  ModelSource source_;
  std::unique_ptr<PortableModel> model_;
};

}  // namespace kvtrie
