#include "format/trie/segment_coder.h"

#include <algorithm>

#include "format/trie/profile_store.h"

namespace kvtrie {
namespace {

// Returns the link of a chain's first block (spec, "Content hashes"). It names the base by its
// blocks, so that it outlasts a change of the base's parent.
Digest chain_start(const Coding& coding, const OpenSegment* base) {
  Bytes bytes;
  ByteWriter out(bytes);
  Coding alone = coding;
  alone.base = {};
  if (coding.profile || coding.is_modelled()) write_coding(alone, out);
  if (base != nullptr) {
    out.varint(coding.base.rows);
    for (const BandShape& band : base->bands) write_digest(band.block, out);
  }
  return bytes.empty() ? Digest() : digest_of(bytes);
}

void begin_run(const Coding& coding, ModelForecaster* model) {
  if (!coding.is_modelled()) return;
  if (model == nullptr)
    fail(ErrorKind::kCorrupt, "a segment needs a model, and its session is of another codec");
  if (static_cast<uint32_t>(std::ranges::max(coding.run.tokens)) >= model->shape().vocabulary)
    fail(ErrorKind::kCorrupt, "a segment has a token that its model has not");
  model->begin_segment(coding.run.tokens, coding.origin, coding.run.layers);
}

}  // namespace

OpenSegment::OpenSegment(const Segment& segment, std::span<const PlaneShape> planes,
                         std::shared_ptr<const OpenSegment> its_base)
    : coding(segment.coding),
      lead(segment.lead),
      bands(band_shapes(segment, planes)),
      base(std::move(its_base)) {
  if (base && coding.base.rows - 1 + segment.rows > base->rows())
    fail(ErrorKind::kCorrupt, "a segment reaches past the end of its base");
  if (coding.profile && !std::ranges::all_of(planes, &PlaneShape::predictable))
    fail(ErrorKind::kCorrupt, "a segment has a profile for planes that cannot be predicted");
  if (coding.lossy && !std::ranges::all_of(planes, takes_floats))
    fail(ErrorKind::kCorrupt, "a segment is lossy, and its planes cannot be");
  if (base && (base->coding.lossy != coding.lossy || base->coding.is_modelled()))
    fail(ErrorKind::kCorrupt, "a segment and its base differ in their codecs");
  if (const size_t cut = 2 * size_t{coding.run.layers};
      cut != planes.size() && std::ranges::count(bands, cut, &BandShape::first_plane) == 0)
    fail(ErrorKind::kCorrupt, "a segment's run does not end where a block does");
  Digest chain = chain_start(coding, base.get());
  if (!chain) return;
  for (BandShape& band : bands) band.chain = std::exchange(chain, band.block);
}

std::vector<BandRun> OpenSegment::runs() const {
  if (is_chain()) return {{.first = 0, .end = bands.size()}};
  std::vector<BandRun> result;
  result.reserve(bands.size());
  for (size_t b = 0; b < bands.size(); ++b) result.push_back({.first = b, .end = b + 1});
  return result;
}

std::shared_ptr<const OpenSegment> open_segment(Archive& archive, const Segment& segment,
                                                std::span<const PlaneShape> planes) {
  std::shared_ptr<const OpenSegment> base;
  if (segment.coding.has_base()) {
    const std::shared_ptr<const Segment> stored = archive.read_segment(segment.coding.base.segment);
    if (stored->coding.has_base()) fail(ErrorKind::kCorrupt, "a segment's base has a base");
    base = std::make_shared<const OpenSegment>(*stored, planes, nullptr);
  }
  return std::make_shared<const OpenSegment>(segment, planes, std::move(base));
}

std::vector<Digest> blocks_beneath(Archive& archive, const OpenSegment& segment) {
  std::vector<Digest> blocks;
  if (segment.base) {
    for (const BandShape& band : segment.base->bands) blocks.push_back(band.block);
  }
  for (const OpenSegment* const coded : {&segment, segment.base.get()}) {
    if (coded == nullptr || !coded->coding.profile) continue;
    const Profile profile = archive.read_profile(coded->coding.profile);
    for (const Chunk& chunk : predictor_chunks(profile, coded->coding))
      blocks.push_back(chunk.block);
  }
  return blocks;
}

// NOLINTBEGIN(misc-no-recursion): a base has no base.
SegmentDecoder::SegmentDecoder(Archive& archive, const OpenSegment& segment, Workspace& space,
                               SegmentDecoder* base, ModelForecaster* model)
    : archive_(archive), segment_(segment), space_(space), base_(base), model_(model) {
  begin_run(segment.coding, model);
  if (segment.base && base == nullptr) {
    own_base_ = std::make_unique<SegmentDecoder>(archive, *segment.base, space.for_base());
    base_ = own_base_.get();
  }
  if (segment.coding.lossy) {
    const BlockShape& shape = segment.bands.front().shape;
    basis_ = load_basis(archive, segment.coding, shape.planes);
    if (!fits_lossy_block(shape, basis_->layout))
      fail(ErrorKind::kCorrupt, "a segment has too many values for its basis");
  }
  if (segment.coding.lossy || !segment.coding.profile) return;
  predictor_ = load_predictor(archive, segment.coding);
  space.decoder_history.begin_segment(*predictor_, segment.rows(), segment.coding.origin,
                                      space.kernels);
}

BlockAids SegmentDecoder::aids_for(const BandShape& band) {
  BlockAids aids{.history = predictor_ ? &space_.decoder_history : nullptr};
  if (base_ != nullptr) aids.base = base_->rows_for(band, segment_.coding.base.rows - 1);
  if (!segment_.is_run(band)) return aids;
  ByteSpan rest = space_.for_base().content.take(band.shape.size_bytes());
  aids.base = rest;
  aids.extend_base = [this, &band, rest](size_t p, ByteView before) mutable {
    if (p != 0) model_->accept(band.first_plane + p - 1, before);
    rest = rest.subspan(before.size());
    if (!rest.empty()) model_->predict(band.first_plane + p, rest);
  };
  return aids;
}

const LoadedBlock& SegmentDecoder::band(size_t index) {
  if (!segment_.is_chain()) next_band_ = std::max(next_band_, index);
  for (; next_band_ <= index; ++next_band_) {
    const BandShape& next = segment_.bands[next_band_];
    const BlockAids aids = aids_for(next);
    loaded_ =
        basis_ ? load_lossy_block(
                     archive_, next, space_,
                     {.basis = basis_.get(), .origin = segment_.coding.origin, .base = aids.base})
               : load_block(archive_, next, space_, aids);
  }
  return loaded_;
}

ByteView SegmentDecoder::plane(size_t index) {
  const auto holder =
      std::ranges::upper_bound(segment_.bands, index, {}, &BandShape::first_plane) - 1;
  const size_t inside = index - holder->first_plane;
  const BlockShape before{.planes = holder->shape.planes.first(inside), .rows = holder->shape.rows};
  return band(static_cast<size_t>(holder - segment_.bands.begin()))
      .content.subspan(before.size_bytes(), holder->shape.plane_bytes(inside));
}

ByteView SegmentDecoder::rows_for(const BandShape& other, uint32_t first_row) {
  const ByteSpan rows = space_.content.take(other.shape.size_bytes());
  for (size_t p = 0, at = 0; p < other.shape.planes.size(); at += other.shape.plane_bytes(p++)) {
    std::ranges::copy(plane(other.first_plane + p)
                          .subspan(size_t{first_row} * other.shape.planes[p].row_bytes,
                                   other.shape.plane_bytes(p)),
                      &rows[at]);
  }
  return rows;
}
// NOLINTEND(misc-no-recursion)

SegmentEncoder::SegmentEncoder(ArchiveWriter& archive, const OpenSegment& segment, Effort effort,
                               Workspace& space, ModelForecaster* model)
    : archive_(archive),
      segment_(segment),
      space_(space),
      settings_{.effort = effort},
      model_(model),
      chain_(segment.bands.front().chain) {
  begin_run(segment.coding, model);
  if (segment.base) base_.emplace(archive, *segment.base, space.for_base());
  if (!segment.coding.profile) return;
  predictor_ = load_predictor(archive, segment.coding);
  settings_.encoder_aids.history = &space.encoder_history;
  settings_.decoder_aids.history = &space.decoder_history;
  for (LayerHistory* const history : {&space.encoder_history, &space.decoder_history})
    history->begin_segment(*predictor_, segment.rows(), segment.coding.origin, space.kernels);
}

// The block is checked against this same base, so that the model is run only once.
ByteView SegmentEncoder::base_for(const BandShape& band, ByteView content) {
  if (base_) return base_->rows_for(band, segment_.coding.base.rows - 1);
  if (!segment_.is_run(band)) return {};
  const ByteSpan base = space_.for_base().content.take(content.size());
  for (size_t p = 0, at = 0; p < band.shape.planes.size(); at += band.shape.plane_bytes(p++)) {
    model_->predict(band.first_plane + p, base.subspan(at));
    model_->accept(band.first_plane + p, content.subspan(at, band.shape.plane_bytes(p)));
  }
  return base;
}

Digest SegmentEncoder::store(size_t band, ByteView content, const RowSums& sums) {
  const BandShape& shape = segment_.bands[band];
  settings_.encoder_aids.base = settings_.decoder_aids.base = base_for(shape, content);
  const Digest id = block_id_of(shape.shape, sums, chain_);
  store_block(archive_, id, shape.shape, content, space_, settings_);
  if (segment_.is_chain()) chain_ = id;
  return id;
}

}  // namespace kvtrie
