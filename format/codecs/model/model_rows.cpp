#include "format/codecs/model/model_rows.h"

#include <algorithm>

namespace kvtrie {

bool can_be_modelled(const ModelShape& model, const CacheLayout& layout,
                     std::span<const Token> tokens) {
  if (!layout.has_tokens || layout.sections.size() <= kModelledSection) return false;
  const Section& section = layout.sections[kModelledSection];
  return !section.sliding && section.first_position == 0 && section.rows != 0 &&
         section.rows <= tokens.size() && fits_model(model, section.plane_shapes()) &&
         std::ranges::all_of(
             tokens, [&](Token token) { return static_cast<uint32_t>(token) < model.vocabulary; });
}

void ModelRows::follow(const Session& session, std::span<const Piece> pieces) {
  PortableModel& model = runtime_.models.model_for(session.info);
  const std::vector<PlaneShape> shapes = session.layout.sections[kModelledSection].plane_shapes();
  if (!fits_model(model.shape(), shapes)) fail(ErrorKind::kCorrupt, "it does not fit its model");
  for (const Piece& piece : pieces) {
    const Coding& coding = piece.segment->coding;
    if (piece.first != 0 || (coding.is_modelled() && coding.origin.position != piece.row))
      fail(ErrorKind::kCorrupt, "its rows are no path from the start");
  }
  if (shapes != shapes_) {
    shapes_ = shapes;
    decoded_.clear();
    forecaster_.emplace(model, shapes_, std::bind_front(&ModelRows::copy_rows, this));
  }
  const auto is_same = [](const Piece& a, const Piece& b) {
    return a.id == b.id && a.row == b.row;
  };
  const auto common =
      static_cast<size_t>(std::ranges::mismatch(pieces, pieces_, is_same).in1 - pieces.begin());
  decoded_.resize(std::min(decoded_.size(), common));
  forecaster_->forget_from(common == 0 ? 0 : pieces[common - 1].row);
  pieces_.assign(pieces.begin(), pieces.end());
}

void ModelRows::copy_rows(size_t plane, uint32_t position, ByteSpan rows) const {
  const size_t row_bytes = shapes_[plane].row_bytes;
  auto piece = std::ranges::upper_bound(pieces_, position, {}, &Piece::row) - 1;
  for (size_t skipped = position - piece->row; !rows.empty(); skipped = 0, ++piece) {
    const ByteView from = decoded_[piece - pieces_.begin()].planes[plane].subspan(
        skipped * row_bytes, std::min((piece->count - skipped) * row_bytes, rows.size()));
    std::ranges::copy(from, rows.begin());
    rows = rows.subspan(from.size());
  }
}

void ModelRows::decode_next() {
  const auto open = open_segment(archive_, *pieces_[decoded_.size()].segment, shapes_);
  Decoded decoded;
  runtime_.workers.run(1, [&](size_t, Workspace& space) {
    SegmentDecoder decoder(archive_, *open, space, nullptr, &*forecaster_);
    for (size_t b = 0; b < open->bands.size(); ++b) {
      const LoadedBlock& loaded = decoder.band(b);
      const ByteView content =
          decoded.contents.emplace_back(loaded.content.begin(), loaded.content.end());
      decoded.blocks.push_back({.content = content, .sums = loaded.sums});
      const BlockShape& shape = open->bands[b].shape;
      for (size_t p = 0, at = 0; p < shape.planes.size(); at += shape.plane_bytes(p++))
        decoded.planes.push_back(content.subspan(at, shape.plane_bytes(p)));
      runtime_.progress.check_cancelled();
    }
  });
  decoded_.push_back(std::move(decoded));
}

const LoadedBlock& ModelRows::block(size_t piece, size_t band) {
  while (decoded_.size() <= piece) decode_next();
  return decoded_[piece].blocks[band];
}

}  // namespace kvtrie
