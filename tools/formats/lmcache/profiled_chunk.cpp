#include "tools/formats/lmcache/profiled_chunk.h"

#include <algorithm>
#include <cstring>

#include "format/records/limits.h"
#include "format/records/segment.h"

namespace kvtrie {
namespace {

constexpr std::string_view kMagic = "\x89KVCHK1\n";
constexpr std::string_view kWhat = "a chunk";
// A session refines its last 256 rows, which is all of a usual chunk, and so would decode each row
// twice. A chunk refines only the rows that are younger than this, and has finer steps for all. On
// SmolLM2 that gives a lower divergence, in a seventh fewer bytes and a fifth less time.
constexpr uint32_t kRefinedAges = 64;
constexpr int kFinerLevels = 5;

bool refines(PredictorRole role) {
  return role == PredictorRole::kRefinement || role == PredictorRole::kWideRefinement;
}

uint64_t seed_of(std::string_view name) { return checksum_of(bytes_of(name)); }

template <class Value>
void pick_channels(ByteView from, std::span<const uint32_t> channels, uint8_t* to) {
  for (size_t row = 0; row < from.size(); row += channels.size() * sizeof(Value)) {
    const uint8_t* const values = from.data() + row;
    for (const uint32_t channel : channels) {
      std::memcpy(to, values + channel * sizeof(Value), sizeof(Value));
      to += sizeof(Value);
    }
  }
}

enum class Towards : uint8_t { kProfile, kChunk };

// A profile has each layer's keys and then its values. `channels` are as other_pairing gives them,
// or empty.
void reorder(const ChunkLayout& layout, std::vector<uint32_t> channels, Towards towards,
             ByteView from, ByteSpan to) {
  if (towards == Towards::kChunk) {
    const std::vector<uint32_t> forward = channels;
    for (uint32_t c = 0; c < forward.size(); ++c) channels[forward[c]] = c;
  }
  const size_t size = layout.plane_bytes();
  for (size_t p = 0; p < 2 * size_t{layout.layers}; ++p) {
    const size_t in_chunk = p % 2 * layout.layers + p / 2;
    const ByteView plane = from.subspan((towards == Towards::kChunk ? p : in_chunk) * size, size);
    uint8_t* const target = &to[(towards == Towards::kChunk ? in_chunk : p) * size];
    if (p % 2 == 1 || channels.empty()) {
      std::ranges::copy(plane, target);
    } else if (layout.plane.type == ElementType::kF32) {
      pick_channels<uint32_t>(plane, channels, target);
    } else {
      pick_channels<uint16_t>(plane, channels, target);
    }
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

PredictorRole ProfiledChunkCoder::role_of_run(const Run& run) const {
  return run.part ? profile_->parts()[*run.part].role : PredictorRole::kExact;
}

ByteView ProfiledChunkCoder::rows_of(const Run& run, ByteView all, Scratch<uint8_t>& store) const {
  if (run.rows == layout_.rows) return all;
  const size_t size = size_t{run.rows} * layout_.plane.row_bytes;
  const ByteSpan rows = store.take(planes_.size() * size);
  for (size_t p = 0; p < planes_.size(); ++p) {
    std::ranges::copy(all.subspan((p * layout_.rows + run.first) * layout_.plane.row_bytes, size),
                      &rows[p * size]);
  }
  return rows;
}

std::vector<ProfiledChunkCoder::Run> ProfiledChunkCoder::plan_exact(uint32_t predictor) const {
  std::vector<Run> runs;
  for (uint32_t row = 0; row < layout_.rows; row += kMaxBlockRows)
    runs.push_back({predictor, row, std::min(kMaxBlockRows, layout_.rows - row)});
  return runs;
}

std::vector<ProfiledChunkCoder::Run> ProfiledChunkCoder::plan_lossy(std::span<const uint32_t> bases,
                                                                    ByteView original) const {
  const uint32_t rows = layout_.rows;
  const LoadedBasis& base = profile_->basis(bases.front());
  // Sinks stay exact, and so do rows that the basis was not made for.
  std::vector<bool> is_lossy = ordinary_rows({.planes = planes_, .rows = rows}, original, base);
  if (position_ == 0) std::fill_n(is_lossy.begin(), std::min(kSinkRows, rows), false);
  const uint32_t most_rows = lossy_grid(planes_, base.layout);
  std::vector<Run> runs;
  const auto cover = [&](uint32_t part, uint32_t first, uint32_t end, bool has_exact_runs) {
    for (uint32_t row = first, count = 0; row < end; row += count) {
      count = 1;
      while (row + count < end && count < most_rows && is_lossy[row + count] == is_lossy[row])
        ++count;
      if (is_lossy[row]) {
        runs.push_back({part, row, count});
      } else if (has_exact_runs) {
        runs.push_back({std::nullopt, row, count});
      }
    }
  };
  cover(bases.front(), 0, rows, true);
  for (const uint32_t part : bases.subspan(1)) {
    const LoadedBasis& refinement = profile_->basis(part);
    if (refinement.first_age >= kRefinedAges) continue;
    const auto end_age = static_cast<uint32_t>(refinement.first_age + refinement.age_levels.size());
    cover(part, rows - std::min(end_age, rows), rows - std::min(refinement.first_age, rows), false);
  }
  return runs;
}

void ProfiledChunkCoder::write_run(const Run& run, ByteView original, int step_level,
                                   ByteWriter& out) {
  const RowOrigin origin{.position = position_ + run.first};
  const PredictorRole role = role_of_run(run);
  ByteView content = rows_of(run, original, space_.content);
  if (role != PredictorRole::kExact) {
    const LossyAids aids{.basis = &profile_->basis(*run.part),
                         .origin = origin,
                         .base = refines(role) ? rows_of(run, decoded_, space_.coded) : ByteView()};
    const Fineness fineness{.level = refines(role) ? step_level : step_level - kFinerLevels,
                            .last_age = layout_.rows - run.first - run.rows,
                            .least_quick_values = kLeastQuickValues};
    write_block(space_.lossy.encode({.planes = planes_, .rows = run.rows}, content, aids, fineness),
                out);
    return;
  }
  BlockAids aids;
  if (run.part) {
    aids.history = &space_.encoder_history;
    aids.history->begin_segment(profile_->predictor(*run.part), run.rows, origin, space_.kernels);
  }
  for (const Band& band : plan_bands(planes_, run.rows)) {
    const BlockShape shape{.planes = std::span(planes_).first(band.planes), .rows = run.rows};
    out.varint(band.planes);
    write_block(space_.encoder.encode(shape, content.first(shape.size_bytes()), aids), out);
    content = content.subspan(shape.size_bytes());
  }
}

ProfiledChunkCoder::Run ProfiledChunkCoder::read_run(ByteReader& in) const {
  Run run;
  if (const size_t number = in.bounded(profile_->parts().size(), "part"); number != 0) {
    run.part = static_cast<uint32_t>(number - 1);
    if (profile_->parts()[*run.part].kind != kind_ ||
        role_of_run(run) == PredictorRole::kStateSteps)
      in.corrupt("it names a part of its profile that is for other planes");
  }
  run.first = in.bounded(layout_.rows, "first row");
  run.rows = in.bounded(std::min(kMaxBlockRows, layout_.rows - run.first), "number of rows");
  if (run.rows == 0) in.corrupt("it has an empty run");
  return run;
}

void ProfiledChunkCoder::decode_run(const Run& run, ByteReader& in) {
  const RowOrigin origin{.position = position_ + run.first};
  const PredictorRole role = role_of_run(run);
  const BlockShape whole{.planes = planes_, .rows = run.rows};
  const bool is_in_place = run.rows == layout_.rows && !refines(role);
  const ByteSpan rows = is_in_place ? decoded_ : space_.decoded.take(whole.size_bytes());
  if (role != PredictorRole::kExact) {
    if (!fits_lossy_block(whole, layout_of(role))) in.corrupt("a run has too many values");
    space_.lossy.decode(
        whole, in.bytes(in.varint()), rows,
        {.basis = &profile_->basis(*run.part),
         .origin = origin,
         .base = refines(role) ? rows_of(run, decoded_, space_.coded) : ByteView()});
  } else {
    BlockAids aids;
    if (run.part) {
      aids.history = &space_.decoder_history;
      aids.history->begin_segment(profile_->predictor(*run.part), run.rows, origin, space_.kernels);
    }
    for (size_t plane = 0, count = 0; plane < planes_.size(); plane += count) {
      count = in.bounded(planes_.size() - plane, "number of planes");
      if (count == 0) in.corrupt("it has an empty block");
      const BlockShape shape{.planes = whole.planes.first(count), .rows = run.rows};
      space_.decoder.decode(shape, in.bytes(in.varint()),
                            rows.subspan(plane * whole.plane_bytes(0), shape.size_bytes()), aids);
    }
  }
  for (size_t p = 0; !is_in_place && p < planes_.size(); ++p) {
    std::ranges::copy(rows.subspan(p * whole.plane_bytes(0), whole.plane_bytes(0)),
                      &decoded_[(p * layout_.rows + run.first) * layout_.plane.row_bytes]);
  }
}

std::optional<Bytes> ProfiledChunkCoder::encode(std::string_view name, const ChunkProfile& profile,
                                                const ChunkLayout& layout, ByteView content,
                                                ChunkCoding coding) {
  if (content.size() != layout.size_bytes() || !begin(profile, layout)) return std::nullopt;
  const bool is_lossy = coding.kl > 0;
  std::vector<uint32_t> parts;
  if (is_lossy) {
    parts = profile.profile().bases_for(kind_);
  } else if (const auto predictor = profile.profile().predictor_for(kind_, coding.level)) {
    parts = {*predictor};
  }
  if (parts.empty()) return std::nullopt;
  const std::vector<UsualKeys> usual = profile.usual_keys(parts.front());
  const std::optional<KeyFit> fit = fit_keys(usual, layout.plane, layout.rows, content);
  if (!fit) return std::nullopt;
  position_ = fit->position;

  const ByteSpan original = original_.take(content.size());
  reorder(layout, fit->has_other_pairing ? other_pairing(usual) : std::vector<uint32_t>(),
          Towards::kProfile, content, original);
  decoded_ = decoded_store_.take(content.size());
  const int step_level = is_lossy ? step_level_for(profile.profile().calibration, coding.kl) : 0;
  const std::vector<Run> plan = is_lossy ? plan_lossy(parts, original) : plan_exact(parts.front());
  if (std::ranges::none_of(plan, [](const Run& run) { return run.part.has_value(); }))
    return std::nullopt;
  Bytes runs;
  ByteWriter out(runs);
  for (const Run& run : plan) {
    out.varint(run.part ? *run.part + 1 : 0);
    out.varint(run.first);
    out.varint(run.rows);
    const size_t start = runs.size();
    write_run(run, original, step_level, out);
    ByteReader written(ByteView(runs).subspan(start), kWhat);
    decode_run(run, written);
  }
  if (!is_lossy && !std::ranges::equal(decoded_, original))
    fail(ErrorKind::kCorrupt, "a new chunk did not decode to its rows; test this machine's memory");
  return sealed(name, {.profile = profile.id(),
                       .kl = coding.kl,
                       .fit = *fit,
                       .content_checksum = checksum_of(decoded_),
                       .runs = runs});
}

void ProfiledChunkCoder::decode(const ChunkHeader& header, const ChunkProfile& profile,
                                const ChunkLayout& layout, ByteSpan content) {
  ByteReader in(header.runs, kWhat);
  if (header.profile != profile.id() || content.size() != layout.size_bytes() ||
      !begin(profile, layout))
    in.corrupt("it does not fit its profile");
  position_ = header.fit.position;
  decoded_ = decoded_store_.take(content.size());
  std::optional<uint32_t> first_part;
  uint32_t known_rows = 0;
  while (in.remaining() != 0) {
    const Run run = read_run(in);
    const PredictorRole role = role_of_run(run);
    if (refines(role) ? run.first + run.rows > known_rows : run.first != known_rows)
      in.corrupt("its runs are out of order");
    if (role != PredictorRole::kExact && header.kl == 0) in.corrupt("it is not exact");
    decode_run(run, in);
    known_rows = std::max(known_rows, run.first + run.rows);
    if (!first_part) first_part = run.part;
  }
  if (known_rows != layout.rows) in.corrupt("it lacks rows");
  if (!checksum_matches(decoded_, 0, header.content_checksum))
    in.corrupt("it does not decode to what was stored");
  if (header.fit.has_other_pairing && !first_part) in.corrupt("no part tells its pairing");
  reorder(layout,
          header.fit.has_other_pairing ? other_pairing(profile.usual_keys(*first_part))
                                       : std::vector<uint32_t>(),
          Towards::kChunk, decoded_, content);
}

}  // namespace kvtrie
