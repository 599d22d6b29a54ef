#include "format/profile.h"

#include <algorithm>
#include <numeric>

#include "codec/profile/predictor.h"
#include "format/limits.h"

namespace kvtrie {
namespace {

void write_kind(const SectionKind& kind, ByteWriter& out) {
  out.u8(kind.sliding ? 1 : 0);
  out.varint(kind.widths.size());
  for (const uint32_t width : kind.widths) out.varint(width);
}

SectionKind read_kind(ByteReader& in) {
  SectionKind kind;
  kind.sliding = in.bounded(true, "sliding flag");
  kind.widths.resize(in.bounded(kMaxSectionPlanes, "plane count"));
  for (uint32_t& width : kind.widths) width = in.bounded(kMaxPredictedWidth, "width");
  return kind;
}

}  // namespace

SectionKind SectionKind::of(const Section& section) {
  SectionKind kind{.widths = {}, .sliding = section.sliding};
  for (const Plane& plane : section.planes) kind.widths.push_back(plane.shape.width());
  return kind;
}

Digest SectionKind::choice_key(const ModelIdentity* identity) const {
  Bytes bytes;
  ByteWriter out(bytes);
  write_kind(*this, out);
  return digest_of(bytes, identity != nullptr ? identity->key() : 0);
}

std::string SectionKind::describe() const {
  return fmt::format("{} {}planes with {} values a token", widths.size(),
                     sliding ? "sliding-window " : "",
                     std::reduce(widths.begin(), widths.end(), uint64_t{0}));
}

std::optional<uint32_t> Profile::predictor_for(const SectionKind& kind, int level) const {
  std::optional<uint32_t> best;
  for (uint32_t i = 0; i < predictors.size(); ++i) {
    if (predictors[i].kind == kind && predictors[i].level <= level &&
        (!best || predictors[i].level > predictors[*best].level)) {
      best = i;
    }
  }
  return best;
}

bool Profile::fits(const CacheLayout& layout, int level) const {
  return std::ranges::any_of(layout.sections, [&](const Section& section) {
    return predictor_for(SectionKind::of(section), level).has_value();
  });
}

Bytes encode_profile(const Profile& profile) {
  Bytes payload;
  ByteWriter out(payload);
  write_identity(profile.identity, out);
  out.varint(profile.rows);
  out.varint(profile.predictors.size());
  for (const StoredPredictor& predictor : profile.predictors) {
    write_kind(predictor.kind, out);
    out.varint(predictor.level);
    out.varint(predictor.chunks.size());
    for (const Chunk& chunk : predictor.chunks) {
      out.varint(chunk.size_bytes);
      write_digest(chunk.block, out);
    }
  }
  return payload;
}

Profile decode_profile(ByteView payload) {
  ByteReader in(payload, "a profile");
  Profile profile;
  profile.identity = read_identity(in);
  profile.rows = in.varint();
  profile.predictors.resize(in.bounded(kMaxPredictors, "predictor count"));
  for (StoredPredictor& predictor : profile.predictors) {
    predictor.kind = read_kind(in);
    predictor.level = in.bounded(uint8_t{kHighestLevel}, "level");
    predictor.chunks.resize(in.bounded(kMaxPredictorChunks, "chunk count"));
    for (Chunk& chunk : predictor.chunks) {
      chunk.size_bytes = in.bounded(kMaxRowBytes, "chunk size");
      if (chunk.size_bytes == 0) in.corrupt("a chunk is empty");
      chunk.block = read_digest(in);
    }
  }
  in.finish();
  return profile;
}

}  // namespace kvtrie
