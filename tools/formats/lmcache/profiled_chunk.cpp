#include "tools/formats/lmcache/profiled_chunk.h"

#include <algorithm>

#include "format/records/limits.h"
#include "format/records/segment.h"

namespace kvtrie {
namespace {

constexpr std::string_view kMagic = "\x89KVCHK1\n";
constexpr std::string_view kWhat = "a chunk";
// On SmolLM2, these give a prefix about the divergence of a session of the same quality. They take
// a fifth more bytes than a session's refinements would, and three fifths of the time to decode.
constexpr uint32_t kExactLastRows = 16;
constexpr int kFinerLevels = 5;

uint64_t seed_of(std::string_view name) { return checksum_of(bytes_of(name)); }

template <class Value>
void pick_channels(ByteView from, std::span<const uint32_t> channels, uint8_t* __restrict to) {
  // From neighbours to halves, a stretch takes every other channel, which the compiler vectorises.
  std::vector<std::pair<size_t, size_t>> stretches;  // the first channel, and the count
  for (size_t c = 0; c < channels.size(); ++c) {
    if (c == 0 || channels[c] != channels[c - 1] + 2) stretches.emplace_back(channels[c], 0);
    ++stretches.back().second;
  }
  for (size_t row = 0; row < from.size(); row += channels.size() * sizeof(Value)) {
    for (const auto& [first, count] : stretches) {
      const uint8_t* const values = from.data() + row + first * sizeof(Value);
      for (size_t i = 0; i < count; ++i)
        store(load<Value>(values + 2 * i * sizeof(Value)), to + i * sizeof(Value));
      to += count * sizeof(Value);
    }
  }
}

// Copies rows of a plane. Unless `channels` is empty, it says where each channel comes from.
void copy_rows(ByteView from, ElementType type, std::span<const uint32_t> channels, uint8_t* to) {
  if (channels.empty()) {
    std::ranges::copy(from, to);
  } else if (type == ElementType::kF32) {
    pick_channels<uint32_t>(from, channels, to);
  } else {
    pick_channels<uint16_t>(from, channels, to);
  }
}

void write_block(ByteView block, ByteWriter& out) {
  out.varint(block.size());
  out.bytes(block);
}

Bytes sealed(std::string_view name, const ChunkHeader& header) {
  Bytes body;
  ByteWriter fields(body);
  write_digest(header.profile, fields);
  fields.varint(header.part);
  fields.u32(std::bit_cast<uint32_t>(header.kl));
  fields.varint(header.fit.position);
  fields.varint(header.fit.has_other_pairing ? 1 : 0);
  fields.u64(header.content_checksum);
  fields.bytes(header.runs);
  Bytes chunk;
  ByteWriter out(chunk);
  out.bytes(bytes_of(kMagic));
  out.u64(checksum_of(body, seed_of(name)));
  write_block(body, out);
  return chunk;
}

}  // namespace

bool is_profiled_chunk(ByteView coded) { return text_of(coded).starts_with(kMagic); }

ChunkHeader read_chunk_header(std::string_view name, ByteView coded) {
  ByteReader outer(coded, kWhat);
  if (text_of(outer.bytes(kMagic.size())) != kMagic) outer.corrupt("its magic is wrong");
  const uint64_t checksum = outer.u64();
  const ByteView body = outer.bytes(outer.varint());
  if (!checksum_matches(body, seed_of(name), checksum))
    fail(ErrorKind::kCorrupt, "a chunk is damaged, or is not the one that was asked for");
  ByteReader in(body, kWhat);
  ChunkHeader header{.profile = read_digest(in)};
  header.part = in.bounded(UINT32_MAX, "part");
  header.kl = std::bit_cast<float>(in.u32());
  if (!(header.kl >= 0 && header.kl <= 1)) in.corrupt("its divergence is out of range");
  header.fit.position = in.bounded(uint32_t{INT32_MAX}, "position");
  header.fit.has_other_pairing = in.bounded(1, "pairing") == 1;
  header.content_checksum = in.u64();
  header.runs = in.rest();
  return header;
}

bool ProfiledChunkCoder::begin(const ChunkProfile& profile, const ChunkLayout& layout) {
  if (!is_float(layout.plane.type) || !takes_floats(layout.plane) || layout.size_bytes() == 0 ||
      layout.layers > kMaxSectionPlanes)
    return false;
  profile_ = &profile;
  layout_ = layout;
  planes_.assign(2 * size_t{layout.layers}, layout.plane);
  kind_.widths.assign(planes_.size(), layout.plane.width());
  return std::ranges::count(profile.parts(), kind_, &StoredPredictor::kind) != 0;
}

void ProfiledChunkCoder::use_part(uint32_t part, KeyFit fit) {
  part_ = part;
  position_ = fit.position;
  to_profile_.clear();
  if (fit.has_other_pairing) to_profile_ = other_pairing(profile_->usual_keys(part));
  to_chunk_.resize(to_profile_.size());
  for (uint32_t c = 0; c < to_profile_.size(); ++c) to_chunk_[to_profile_[c]] = c;
}

// A profile has each layer's keys and then its values.
size_t ProfiledChunkCoder::offset_of(const Run& run, size_t plane) const {
  return (plane % 2 * layout_.layers + plane / 2) * layout_.plane_bytes() +
         size_t{run.first} * layout_.plane.row_bytes;
}

ByteView ProfiledChunkCoder::gather(const Run& run, ByteView content) {
  const size_t size = size_t{run.rows} * layout_.plane.row_bytes;
  const ByteSpan rows = space_.content.take(planes_.size() * size);
  for (size_t p = 0; p < planes_.size(); ++p) {
    copy_rows(content.subspan(offset_of(run, p), size), layout_.plane.type,
              std::span(to_profile_).first(p % 2 == 0 ? to_profile_.size() : 0), &rows[p * size]);
  }
  return rows;
}

void ProfiledChunkCoder::scatter(const Run& run, ByteView rows, ByteSpan content) const {
  const size_t size = size_t{run.rows} * layout_.plane.row_bytes;
  for (size_t p = 0; p < planes_.size(); ++p) {
    copy_rows(rows.subspan(p * size, size), layout_.plane.type,
              std::span(to_chunk_).first(p % 2 == 0 ? to_chunk_.size() : 0),
              &content[offset_of(run, p)]);
  }
}

std::vector<ProfiledChunkCoder::Run> ProfiledChunkCoder::plan_runs(ByteView content) {
  const uint32_t rows = layout_.rows;
  std::vector<bool> is_profiled(rows, true);
  uint32_t most_rows = kMaxBlockRows;
  if (is_lossy()) {
    const LoadedBasis& basis = profile_->basis(part_);
    most_rows = lossy_grid(planes_, basis.layout);
    // Rows that the basis was not made for stay exact, as do the sinks and the last rows.
    is_profiled =
        ordinary_rows({.planes = planes_, .rows = rows}, gather({.rows = rows}, content), basis);
    if (position_ == 0) std::fill_n(is_profiled.begin(), std::min(kSinkRows, rows), false);
    std::fill_n(is_profiled.rbegin(), std::min(kExactLastRows, rows), false);
  }
  std::vector<Run> runs;
  for (uint32_t row = 0; row < rows; ++row) {
    if (runs.empty() || runs.back().rows == most_rows ||
        runs.back().is_profiled != is_profiled[row])
      runs.push_back({.first = row, .is_profiled = is_profiled[row]});
    ++runs.back().rows;
  }
  return runs;
}

BlockAids ProfiledChunkCoder::exact_aids(const Run& run, LayerHistory& history) const {
  if (!run.is_profiled) return {};
  history.begin_segment(profile_->predictor(part_), run.rows, {.position = position_ + run.first},
                        space_.kernels);
  return {.history = &history};
}

void ProfiledChunkCoder::write_run(const Run& run, ByteView rows, int step_level, ByteWriter& out) {
  if (run.is_profiled && is_lossy()) {
    const LossyAids aids{.basis = &profile_->basis(part_),
                         .origin = {.position = position_ + run.first}};
    const Fineness fineness{.level = step_level, .least_quick_values = kLeastQuickValues};
    write_block(space_.lossy.encode({.planes = planes_, .rows = run.rows}, rows, aids, fineness),
                out);
    return;
  }
  const BlockAids aids = exact_aids(run, space_.encoder_history);
  for (const Band& band : plan_bands(planes_, run.rows)) {
    const BlockShape shape{.planes = std::span(planes_).first(band.planes), .rows = run.rows};
    out.varint(band.planes);
    write_block(space_.encoder.encode(shape, rows.first(shape.size_bytes()), aids, Effort::kQuick),
                out);
    rows = rows.subspan(shape.size_bytes());
  }
}

ByteView ProfiledChunkCoder::decode_run(const Run& run, ByteReader& in) {
  const BlockShape whole{.planes = planes_, .rows = run.rows};
  const ByteSpan rows = space_.decoded.take(whole.size_bytes());
  if (run.is_profiled && is_lossy()) {
    const LoadedBasis& basis = profile_->basis(part_);
    if (!fits_lossy_block(whole, basis.layout)) in.corrupt("a run has too many values");
    space_.lossy.decode(whole, in.bytes(in.varint()), rows,
                        {.basis = &basis, .origin = {.position = position_ + run.first}});
    return rows;
  }
  const BlockAids aids = exact_aids(run, space_.decoder_history);
  for (size_t plane = 0, count = 0; plane < planes_.size(); plane += count) {
    count = in.bounded(planes_.size() - plane, "number of planes");
    if (count == 0) in.corrupt("it has an empty block");
    const BlockShape shape{.planes = whole.planes.first(count), .rows = run.rows};
    space_.decoder.decode(shape, in.bytes(in.varint()),
                          rows.subspan(plane * whole.plane_bytes(0), shape.size_bytes()), aids);
  }
  return rows;
}

std::optional<Bytes> ProfiledChunkCoder::encode(std::string_view name, const ChunkProfile& profile,
                                                const ChunkLayout& layout, ByteView content,
                                                ChunkCoding coding) {
  if (content.size() != layout.size_bytes() || !begin(profile, layout)) return std::nullopt;
  const std::optional<uint32_t> part = profile.part_for(kind_, coding.kl > 0, coding.level);
  if (!part) return std::nullopt;
  const std::optional<KeyFit> fit =
      fit_keys(profile.usual_keys(*part), layout.plane, layout.rows, content);
  if (!fit) return std::nullopt;
  use_part(*part, *fit);
  const std::vector<Run> plan = plan_runs(content);
  if (std::ranges::none_of(plan, &Run::is_profiled)) return std::nullopt;
  const int step_level =
      is_lossy() ? step_level_for(profile.profile().calibration, coding.kl) - kFinerLevels : 0;

  ChunkHeader header{.profile = profile.id(), .part = *part, .kl = coding.kl, .fit = *fit};
  Bytes runs;
  ByteWriter out(runs);
  for (const Run& run : plan) {
    out.varint(run.rows);
    out.varint(run.is_profiled ? 1 : 0);
    const size_t start = runs.size();
    const ByteView rows = gather(run, content);
    write_run(run, rows, step_level, out);
    ByteReader written(ByteView(runs).subspan(start), kWhat);
    const ByteView decoded = decode_run(run, written);
    if (!(run.is_profiled && is_lossy()) && !std::ranges::equal(decoded, rows))
      fail(ErrorKind::kCorrupt,
           "a new chunk did not decode to its rows; test this machine's memory");
    header.content_checksum = checksum_of(decoded, header.content_checksum);
  }
  header.runs = runs;
  return sealed(name, header);
}

void ProfiledChunkCoder::decode(const ChunkHeader& header, const ChunkProfile& profile,
                                const ChunkLayout& layout, ByteSpan content) {
  ByteReader in(header.runs, kWhat);
  if (header.profile != profile.id() || content.size() != layout.size_bytes() ||
      !begin(profile, layout) || header.part >= profile.parts().size())
    in.corrupt("it does not fit its profile");
  const StoredPredictor& part = profile.parts()[header.part];
  if (header.kl > 0 ? header.part != profile.part_for(kind_, true, 0)
                    : part.role != PredictorRole::kExact || part.kind != kind_)
    in.corrupt("it names the wrong part of its profile");
  use_part(header.part, header.fit);
  uint64_t checksum = 0;
  for (Run run; run.first < layout.rows; run.first += run.rows) {
    run.rows = in.bounded(std::min(kMaxBlockRows, layout.rows - run.first), "number of rows");
    if (run.rows == 0) in.corrupt("it has an empty run");
    run.is_profiled = in.bounded(1, "kind of run") == 1;
    const ByteView rows = decode_run(run, in);
    checksum = checksum_of(rows, checksum);
    scatter(run, rows, content);
  }
  in.finish();
  if (checksum != header.content_checksum) in.corrupt("it does not decode to what was stored");
}

}  // namespace kvtrie
