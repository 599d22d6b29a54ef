#pragma once

#include "format/codecs/session_codec.h"
#include "format/trie/model_levels.h"

namespace kvtrie {

// Only the section after the token list can be modelled.
constexpr size_t kModelledSection = 1;

// Returns whether the model can predict the layout's rows from these tokens.
bool can_be_modelled(const ModelShape& model, const CacheLayout& layout,
                     std::span<const Token> tokens);

// Decodes the rows of sessions of the `model` codec. A modelled segment needs all the rows before
// it, so those of one path are kept in memory, where they also serve the next session that shares
// them.
class ModelRows final : public PathDecoder {
 public:
  ModelRows(Archive& archive, Runtime& runtime) : archive_(archive), runtime_(runtime) {}

  // Throws if the session's model is not at hand.
  void follow(const Session& session, std::span<const Piece> pieces) override;
  const LoadedBlock& block(size_t piece, size_t band) override;

 private:
  struct Decoded {
    std::vector<Bytes> contents;
    std::vector<LoadedBlock> blocks;
    std::vector<ByteView> planes;
  };

  void decode_next();
  void copy_rows(size_t plane, uint32_t position, ByteSpan rows) const;

  Archive& archive_;
  Runtime& runtime_;
  std::vector<PlaneShape> shapes_;
  std::optional<ModelForecaster> forecaster_;
  std::vector<Piece> pieces_;
  std::vector<Decoded> decoded_;  // for the first of those
};

}  // namespace kvtrie
