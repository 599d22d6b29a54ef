#include "format/profile_store.h"

#include <algorithm>

#include "format/block_store.h"

namespace kvtrie {
namespace {

Digest chosen_profile(Archive& archive, const SectionKind& kind, const ModelIdentity* identity) {
  const std::optional<std::string> value =
      archive.look_up(IndexTable::kProfileChoices, kind.choice_key(identity));
  if (!value) return {};
  ByteReader in(bytes_of(*value), "the index");
  return read_digest(in);
}

// A cache of an unrecorded model takes the latest profile of its shape. One of a known model takes
// its own, or else one that was fitted with no model recorded.
Digest find_profile(Archive& archive, const SectionKind& kind, const ModelIdentity& identity) {
  if (!identity.is_known()) return chosen_profile(archive, kind, nullptr);
  const Digest own = chosen_profile(archive, kind, &identity);
  const ModelIdentity unknown;
  return own ? own : chosen_profile(archive, kind, &unknown);
}

}  // namespace

void store_profile(ArchiveWriter& archive, Workers& workers, const ProfileFile& file) {
  for (size_t p = 0; p < file.profile().predictors.size(); ++p) {
    const std::vector<Chunk>& chunks = file.profile().predictors[p].chunks;
    workers.run(chunks.size(), [&](size_t c, Workspace& space) {
      store_block(archive, chunks[c].block,
                  ChunkShape(ElementType::kBytes, chunks[c].size_bytes).block(),
                  file.predictor_bytes(p).subspan(c * kMaxRowBytes, chunks[c].size_bytes), space);
    });
  }
  const auto is_chosen = [&](const StoredPredictor& predictor) {
    return chosen_profile(archive, predictor.kind, nullptr) == file.id();
  };
  if (!std::ranges::all_of(file.profile().predictors, is_chosen) ||
      !survives_damage([&] { archive.read_profile(file.id()); })) {
    archive.put_profile(file.profile());
  }
}

Coding choose_coding(Archive& archive, const CodingOptions& options, const ModelIdentity& identity,
                     const Section& section) {
  Coding coding;
  if (!std::ranges::all_of(section.plane_shapes(), &PlaneShape::predictable)) return coding;
  const SectionKind kind = SectionKind::of(section);
  const auto take = [&](Digest id, const Profile& profile) {
    const std::optional<uint32_t> predictor = profile.predictor_for(kind, options.level);
    if (!predictor || !profile.serves(identity)) return false;
    // llama.cpp has rotated quantised caches since before its files began to say so.
    coding = {.profile = id,
              .predictor = *predictor,
              .origin = {.position = 0, .rotated = identity.rotation != Rotation::kOff}};
    return true;
  };
  if (options.profile != nullptr && take(options.profile->id(), options.profile->profile()))
    return coding;
  const Digest id = find_profile(archive, kind, identity);
  const bool sound = id && survives_damage([&] {
                       if (take(id, archive.read_profile(id))) load_predictor(archive, coding);
                     });
  return sound ? coding : Coding();
}

const std::vector<Chunk>& predictor_chunks(const Profile& profile, const Coding& coding) {
  if (coding.predictor >= profile.predictors.size())
    fail(ErrorKind::kCorrupt, "a segment names a predictor that its profile has not");
  return profile.predictors[coding.predictor].chunks;
}

std::shared_ptr<const Predictor> load_predictor(Archive& archive, const Coding& coding) {
  return archive.predictors().get(coding.profile, coding.predictor, [&] {
    return naming_damage("its profile", [&] {
      const Profile profile = archive.read_profile(coding.profile);
      Workspace space(default_kernels());
      Bytes bytes;
      const std::vector<Chunk>& chunks = predictor_chunks(profile, coding);
      for (const Chunk& chunk : chunks) {
        const ChunkShape shape(ElementType::kBytes, chunk.size_bytes);
        const ByteView content =
            load_block(archive, {.shape = shape.block(), .block = chunk.block}, space).content;
        bytes.reserve(chunks.size() * chunks.front().size_bytes);
        ByteWriter(bytes).bytes(content);
      }
      return read_predictor(bytes, profile.predictors[coding.predictor].kind.widths);
    });
  });
}

}  // namespace kvtrie
