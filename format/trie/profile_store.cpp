#include "format/trie/profile_store.h"

#include <algorithm>

#include "format/trie/block_store.h"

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

// A profile may serve only the exact codec, or only the lossy one. If the archive's choice does not
// have the parts that are `wanted`, this returns the one with the most training rows that has them.
Digest find_profile_with(Archive& archive, const SectionKind& kind, const ModelIdentity& identity,
                         const std::function<bool(const Profile&)>& wanted) {
  const Digest chosen = find_profile(archive, kind, identity);
  if (!chosen || wanted(archive.read_profile(chosen))) return chosen;
  Digest best;
  uint64_t most_rows = 0;
  for (const Digest id : archive.profiles()) {
    survives_damage([&] {
      const Profile profile = archive.read_profile(id);
      if (profile.rows >= most_rows && profile.serves(identity) && wanted(profile))
        std::tie(best, most_rows) = std::pair(id, profile.rows);
    });
  }
  return best;
}

ByteView join_chunks(Archive& archive, Workers& workers, std::span<const Chunk> chunks,
                     Scratch<uint8_t>& store) {
  std::vector<size_t> starts{0};
  for (const Chunk& chunk : chunks) starts.push_back(starts.back() + chunk.size_bytes);
  const ByteSpan bytes = store.take(starts.back());
  workers.run(chunks.size(), [&](size_t c, Workspace& space) {
    const ChunkShape shape(ElementType::kBytes, chunks[c].size_bytes);
    load_block_into(archive, {.shape = shape.block(), .block = chunks[c].block}, space,
                    bytes.subspan(starts[c], chunks[c].size_bytes));
  });
  return bytes;
}

RunJobs jobs_on(ThreadPool& pool) {
  return [&pool](size_t count, const std::function<void(size_t)>& job) {
    pool.run(count, [&](size_t i, size_t /*thread*/) { job(i); });
  };
}

Predictor parse_predictor(ByteView bytes, const StoredPredictor& part, const RunJobs& run) {
  return read_predictor(bytes, part.kind.widths, run, default_kernels().matrix.prefers_bytes);
}

Basis parse_basis(ByteView bytes, const StoredPredictor& part, const RunJobs& run) {
  return read_basis(bytes, part.kind.widths, layout_of(part.role), run);
}

// The caller may be a job that is using its workspace, so this has workspaces of its own.
template <class Read>
auto read_part(Archive& archive, ThreadPool* shared, const Coding& coding, const Read& read) {
  ThreadPool alone(1);
  ThreadPool& pool = shared != nullptr ? *shared : alone;
  Workers workers(pool);
  return naming_damage("its profile", [&] {
    const Profile profile = archive.read_profile(coding.profile);
    Scratch<uint8_t> store;
    const ByteView bytes = join_chunks(archive, workers, predictor_chunks(profile, coding), store);
    return read(bytes, profile.predictors[coding.predictor], jobs_on(pool));
  });
}

// A part that an earlier archive has loaded is not decoded again. Its blocks are still checked, so
// that no new session comes to depend on a copy that has been damaged since.
template <class Part, size_t kMostEntries, class Read>
std::shared_ptr<const Part> load_part(Archive& archive, ThreadPool* pool, const Coding& coding,
                                      PartCache<Part, kMostEntries> LoadedProfiles::* cache,
                                      const Read& read) {
  return (archive.loaded_profiles().*cache).get(coding.profile, coding.predictor, [&] {
    bool was_read = false;
    const auto read_anew = [&] {
      was_read = true;
      return std::make_shared<const Part>(read_part(archive, pool, coding, read));
    };
    LoadedProfiles* const lasting = archive.lasting_profiles();
    if (lasting == nullptr) return read_anew();
    auto part = (lasting->*cache).get(coding.profile, coding.predictor, read_anew);
    if (was_read) return part;
    naming_damage("its profile", [&] {
      const Profile profile = archive.read_profile(coding.profile);
      Scratch<uint8_t> scratch;
      for (const Chunk& chunk : predictor_chunks(profile, coding))
        archive.read_block(chunk.block, scratch);
    });
    return part;
  });
}

// Later sessions take an archive's profile unasked, so even the parts that none uses yet must load.
void check_parts(const ProfileFile& file, Runtime& runtime) {
  for (size_t p = 0; p < file.profile().predictors.size(); ++p) {
    const StoredPredictor& part = file.profile().predictors[p];
    if (part.role == PredictorRole::kExact) {
      parse_predictor(file.predictor_bytes(p), part, jobs_on(runtime.pool));
    } else if (part.role == PredictorRole::kStateSteps) {
      read_state_steps(file.predictor_bytes(p));
    } else {
      parse_basis(file.predictor_bytes(p), part, jobs_on(runtime.pool));
    }
  }
}

ProfileFile lossy_part(const ProfileFile& file) {
  return file.only([&](const StoredPredictor& part) {
    return part.role != PredictorRole::kExact || file.profile().bases_for(part.kind).empty();
  });
}

// A damaged record counts.
bool has_record(Archive& archive, Digest profile) {
  bool is_listed = true;
  survives_damage([&] { is_listed = archive.find_profile(profile).has_value(); });
  return is_listed;
}

}  // namespace

void store_profile(ArchiveWriter& archive, Runtime& runtime, const ProfileFile& file) {
  for (size_t p = 0; p < file.profile().predictors.size(); ++p) {
    const std::vector<Chunk>& chunks = file.profile().predictors[p].chunks;
    runtime.workers.run(chunks.size(), [&](size_t c, Workspace& space) {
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
    check_parts(file, runtime);
    archive.put_profile(file.profile());
  }
}

ProfileFile needed_part(Archive& archive, const ProfileFile& file, bool is_lossy) {
  if (!is_lossy || has_record(archive, file.id())) return file;
  const ProfileFile part = lossy_part(file);
  // The profile that is stored last becomes the archive's choice, so it must serve the exact codec
  // if the present choice does.
  const auto choice_predicts = [&](const StoredPredictor& predictor) {
    const Digest id = find_profile(archive, predictor.kind, file.profile().identity);
    if (!id || id == part.id()) return false;
    bool predicts = true;
    survives_damage([&] {
      predicts = archive.read_profile(id).predictor_for(predictor.kind, kHighestLevel).has_value();
    });
    return predicts;
  };
  return std::ranges::any_of(file.profile().predictors, choice_predicts) ? file : part;
}

void heal_lossy_part(ArchiveWriter& archive, const ProfileFile& file) {
  const ProfileFile part = lossy_part(file);
  if (has_record(archive, part.id()) && !survives_damage([&] { archive.read_profile(part.id()); }))
    archive.put_profile(part.profile());
}

// llama.cpp has rotated quantised caches since before its files began to say so.
RowOrigin first_origin(const ModelIdentity& identity) {
  return {.position = 0, .rotated = identity.rotation != Rotation::kOff};
}

Coding choose_coding(Archive& archive, const CodingOptions& options, const ModelIdentity& identity,
                     const Section& section) {
  Coding coding;
  if (!std::ranges::all_of(section.plane_shapes(), &PlaneShape::predictable)) return coding;
  const SectionKind kind = SectionKind::of(section);
  const auto take = [&](Digest id, const Profile& profile) {
    const std::optional<uint32_t> predictor = profile.predictor_for(kind, options.level);
    if (!predictor || !profile.serves(identity)) return false;
    coding = {.profile = id, .predictor = *predictor, .origin = first_origin(identity)};
    return true;
  };
  if (options.profile != nullptr && take(options.profile->id(), options.profile->profile()))
    return coding;
  const bool sound = survives_damage([&] {
    const Digest id = find_profile_with(archive, kind, identity, [&](const Profile& profile) {
      return profile.predictor_for(kind, kHighestLevel).has_value();
    });
    if (id && take(id, archive.read_profile(id))) load_predictor(archive, coding);
  });
  return sound ? coding : Coding();
}

bool can_be_lossy(const Section& section) {
  size_t places = 0;
  for (const Plane& plane : section.planes) {
    if (!takes_floats(plane.shape) || plane.shape.width() > kMaxPredictedWidth) return false;
    places += plane.shape.width();
  }
  return section.rows != 0 && places <= kMaxWidePlaces;
}

bool can_be_lossy(const CacheLayout& layout) {
  return std::ranges::any_of(layout.sections,
                             [](const Section& section) { return can_be_lossy(section); });
}

std::optional<LossyChoice> choose_lossy(Archive& archive, const CodingOptions& options,
                                        const ModelIdentity& identity, const Section& section) {
  if (options.codec != Codec::kLossy || !can_be_lossy(section)) return std::nullopt;
  const SectionKind kind = SectionKind::of(section);
  const auto has_bases = [&](const Profile& profile) { return !profile.bases_for(kind).empty(); };
  const Digest id = options.profile != nullptr
                        ? options.profile->id()
                        : find_profile_with(archive, kind, identity, has_bases);
  if (!id) return std::nullopt;
  const Profile profile =
      options.profile != nullptr ? options.profile->profile() : archive.read_profile(id);
  LossyChoice choice{.may_be_quick = options.effort() == Effort::kQuick};
  for (const uint32_t basis : profile.bases_for(kind))
    choice.codings.push_back(
        {.profile = id, .predictor = basis, .origin = first_origin(identity), .lossy = true});
  if (choice.codings.empty() || !profile.serves(identity)) return std::nullopt;
  const float floor = options.is_total ? floor_of(profile.calibration) : 0;
  if (options.is_total) require_above_floor(options.max_kl, floor);
  choice.kl = (options.max_kl - floor) * options.aim;
  choice.step_level = step_level_for(profile.calibration,
                                     choice.kl * (profile.state_steps() ? 1 - kStateShare : 1));
  return choice;
}

std::optional<StateChoice> choose_lossy_states(Archive& archive, const CodingOptions& options,
                                               const ModelIdentity& identity,
                                               const CacheLayout& layout) {
  std::optional<LossyChoice> rows;
  for (const Section& section : layout.sections) {
    if (!rows) rows = choose_lossy(archive, options, identity, section);
  }
  if (!rows) return std::nullopt;
  const Profile profile = options.profile != nullptr
                              ? options.profile->profile()
                              : archive.read_profile(rows->codings.front().profile);
  const std::optional<uint32_t> part = profile.state_steps();
  if (!part) return std::nullopt;
  return naming_damage("its profile", [&] {
    Runtime alone;
    Scratch<uint8_t> store;
    const ByteView bytes =
        options.profile != nullptr
            ? options.profile->predictor_bytes(*part)
            : join_chunks(archive, alone.workers, profile.predictors[*part].chunks, store);
    return StateChoice{.steps = read_state_steps(bytes), .kl = kStateShare * rows->kl};
  });
}

bool has_lossy_choice(Archive& archive, const CodingOptions& options, const ModelIdentity& identity,
                      const CacheLayout& layout) {
  return std::ranges::any_of(layout.sections, [&](const Section& section) {
    return choose_lossy(archive, options, identity, section).has_value();
  });
}

void require_above_floor(double max_kl, double floor_kl) {
  if (max_kl > floor_kl) return;
  fail(ErrorKind::kUnsupported, Remedy::kAimAboveFloor,
       "a KL of {:.2g} is below this engine's noise floor of {:.2g}, which even a change in the "
       "cache's last bits gives",
       max_kl, floor_kl);
}

void refuse_without_basis(std::string_view name) {
  fail(ErrorKind::kInvalidArgument, Remedy::kTrainLossyProfile,
       "the lossy codec needs a profile that was trained through the model of '{}'", name);
}

const std::vector<Chunk>& predictor_chunks(const Profile& profile, const Coding& coding) {
  if (coding.predictor >= profile.predictors.size() ||
      profile.predictors[coding.predictor].role == PredictorRole::kStateSteps ||
      (profile.predictors[coding.predictor].role != PredictorRole::kExact) != coding.lossy)
    fail(ErrorKind::kCorrupt, "a segment names a predictor that its profile has not");
  return profile.predictors[coding.predictor].chunks;
}

std::shared_ptr<const Predictor> load_predictor(Archive& archive, const Coding& coding,
                                                ThreadPool* pool) {
  return load_part(archive, pool, coding, &LoadedProfiles::predictors, parse_predictor);
}

std::shared_ptr<const LoadedBasis> load_basis(Archive& archive, const Coding& coding,
                                              std::span<const PlaneShape> planes,
                                              ThreadPool* pool) {
  std::shared_ptr<const LoadedBasis> basis =
      load_part(archive, pool, coding, &LoadedProfiles::bases, parse_basis);
  const auto fits = [&](const BasisPlane& plane) {
    return plane.width() == planes[plane.index].width();
  };
  if (basis->planes.size() != planes.size() || !std::ranges::all_of(basis->planes, fits))
    fail(ErrorKind::kCorrupt, "a segment's basis is for other planes");
  return basis;
}

std::optional<ProfileFile> load_chosen_profile(Archive& archive, const ModelIdentity& identity,
                                               const SectionKind& kind) {
  const Digest id = find_profile(archive, kind, identity);
  return id ? std::optional(load_profile(archive, id)) : std::nullopt;
}

ProfileFile load_profile(Archive& archive, Digest id) {
  const Profile profile = archive.read_profile(id);
  ProfileFile file(profile.identity, profile.rows);
  Runtime alone;
  Scratch<uint8_t> store;
  for (const StoredPredictor& predictor : profile.predictors) {
    const ByteView bytes = join_chunks(archive, alone.workers, predictor.chunks, store);
    file.add(predictor.kind, predictor.level, {bytes.begin(), bytes.end()}, predictor.role);
  }
  file.set_calibration(profile.calibration);
  return file;
}

}  // namespace kvtrie
