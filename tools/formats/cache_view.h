#pragma once

#include "format/session/session_reader.h"

namespace kvtrie {

class Hdf5Session;

// This describes K or V of one layer as heads x positions x channels.
struct ViewTensor {
  ElementType type = ElementType::kF32;  // quantised rows are given as f32
  uint32_t heads = 0;
  uint32_t channels = 0;  // 0 for a V that the cache does not have
  uint64_t offset = 0;    // where `read` is to put it

  uint64_t size_bytes(size_t positions) const {
    return uint64_t{heads} * positions * channels * traits(type).unit_bytes;
  }
};

struct ViewLayer {
  uint32_t index = 0;
  bool sliding = false;
  std::vector<int32_t> positions;     // rising
  std::array<ViewTensor, 2> tensors;  // K and V
};

// Presents a parsed session as plain tensors, whichever program saved it. Its layers have the
// model's numbers, but llama.cpp's files have none, so theirs are counted in the order of the file.
class CacheView {
 public:
  // `told` supplies heads and rotation where the session has none. Decodes no rows. Throws if the
  // session has no tensors that are understood.
  CacheView(SessionReader& reader, Session session, const ModelIdentity& told = {});

  const Session& session() const { return session_; }
  // Returns what had to be assumed, in words for the user, or an empty string.
  const std::string& doubt() const { return doubt_; }
  // Returns the indices of the arrays of the layout that are recurrent states.
  const std::vector<size_t>& states() const { return states_; }
  // Writes the bytes of one of those arrays to `sink`, at `offset`.
  void read_state(size_t array, uint64_t offset, Sink& sink) const;

  // Returns all layers, each with those of its positions that lie from `first` up to `end`.
  std::vector<ViewLayer> layers(uint32_t first = 0, uint32_t end = UINT32_MAX) const;
  // Writes some of those layers to `sink`, at the offsets that the caller has set. It decodes only
  // the blocks that they need.
  void read(std::span<const ViewLayer> layers, Sink& sink) const;

 private:
  // A part says how K or V lies in a section.
  struct Part {
    size_t plane = 0;
    uint32_t code_bits =
        0;  // if it is packed as mlx does, with scales and biases in the next planes
    uint32_t hadamard = 0;
  };
  // A stretch is consecutive positions of a layer.
  struct Stretch {
    uint32_t layer = 0;
    size_t section = 0;
    uint32_t first_row = 0;
    uint32_t first_position = 0;
    uint32_t count = 0;
    std::array<std::optional<Part>, 2> parts;
  };

  void add_llama(const ModelIdentity& told);
  void add_tensors();
  void add_planes(size_t section, Stretch stretch,
                  const std::function<void(const Plane&, Part&, ViewTensor&)>& describe);
  void read_batch(size_t section, uint32_t first, uint32_t end, std::span<const ViewLayer> layers,
                  Sink& sink) const;

  SessionReader& reader_;
  Session session_;
  // If the rows are compressed datasets, this reads them, and `session_` has its layout.
  std::shared_ptr<const Hdf5Session> hdf5_;
  std::string doubt_;
  std::vector<size_t> states_;
  std::map<uint32_t, ViewLayer> layers_;  // without positions
  std::vector<Stretch> stretches_;        // those of a layer rise
};

}  // namespace kvtrie
