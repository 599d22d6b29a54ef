#pragma once

#include "codec/state/state_steps.h"
#include "format/container/archive_writer.h"
#include "format/container/profile_file.h"
#include "format/runtime/runtime.h"

namespace kvtrie {

// These options say how new rows are to be coded.
struct CodingOptions {
  // If it is unset, new sessions are exact, and recoding leaves each in the codec that it has.
  std::optional<Codec> codec;
  int level = kDefaultLevel;
  // This profile is used for the sections that it fits, in place of the archive's choice.
  const ProfileFile* profile = nullptr;
  // The lossy codec allows this mean KL divergence, in nats: above the engine's noise floor, or in
  // all if it `is_total`.
  float max_kl = 0;
  bool is_total = false;
  // It aims for this share of what is allowed above the floor, by the profile's calibration.
  float aim = 1;
  // This is the shape of the matrices in the model's recurrent states. If it is unset, the usual
  // one is tried. If it is not valid, exact states get plain chunks.
  std::optional<MatrixShape> state_shape;

  Effort effort() const {
    return level == 1 ? Effort::kFastest : level <= kDefaultLevel ? Effort::kQuick : Effort::kUsual;
  }
};

// Stores the profile, or heals it, and makes it the archive's choice for its model.
void store_profile(ArchiveWriter& archive, Runtime& runtime, const ProfileFile& file);
// Returns what an archive needs of the profile for sessions of that kind. Lossy ones do not use the
// exact codec's predictors, so those are left out, unless the archive has some already.
ProfileFile needed_part(Archive& archive, const ProfileFile& file, bool is_lossy);
// Stores the record of the profile's lossy part again, if the archive has it and it is damaged.
void heal_lossy_part(ArchiveWriter& archive, const ProfileFile& file);

// Returns the origin of a segment of this model that begins at position 0.
RowOrigin first_origin(const ModelIdentity& identity);

// Returns the coding of a new segment of this section that begins at position 0. It has no profile
// if the archive has none for it, or a damaged one.
Coding choose_coding(Archive& archive, const CodingOptions& options, const ModelIdentity& identity,
                     const Section& section);

// This says how a section's new rows are to be coded lossily.
struct LossyChoice {
  // These are the codings of a segment at position 0: with the basis for all rows, and then with
  // each refinement's.
  std::vector<Coding> codings;
  float kl = 0;
  int step_level = 0;
  bool may_be_quick = false;
};

constexpr std::string_view kWhatCanBeLossy =
    "only K and V of f32, f16, bf16 or q8_0 can be lossy, up to the limits of 8192 values in a "
    "layer's K or V and 2097152 in a token's rows";
bool can_be_lossy(const Section& section);
bool can_be_lossy(const CacheLayout& layout);  // whether any of its sections can
// Returns how to code the section lossily, or nothing if it cannot be lossy or no profile has a
// basis for it.
std::optional<LossyChoice> choose_lossy(Archive& archive, const CodingOptions& options,
                                        const ModelIdentity& identity, const Section& section);

// If a profile has steps for states, those get this share of the divergence that is aimed at, and
// the rows get the rest. A state takes much of a session's bytes, but its errors last
// (spec/rationale.md).
constexpr float kStateShare = 0.2F;

// This says how a session's recurrent states are to be coded lossily.
struct StateChoice {
  StateSteps steps;
  float kl = 0;
};
// Returns nothing unless the profile that codes the layout's rows has been measured on its states
// too.
std::optional<StateChoice> choose_lossy_states(Archive& archive, const CodingOptions& options,
                                               const ModelIdentity& identity,
                                               const CacheLayout& layout);

// Returns whether choose_lossy has a choice for any section of the layout.
bool has_lossy_choice(Archive& archive, const CodingOptions& options, const ModelIdentity& identity,
                      const CacheLayout& layout);
// Throws if a bound on the whole divergence leaves nothing above the floor.
void require_above_floor(double max_kl, double floor_kl);
[[noreturn]] void refuse_without_basis(std::string_view name);

// These throw if the predictor is damaged. Any thread may call them.
const std::vector<Chunk>& predictor_chunks(const Profile& profile, const Coding& coding);
// A part that is not in the cache yet is loaded on the threads of `pool`, if that is given. The
// basis must be one for `planes`.
std::shared_ptr<const Predictor> load_predictor(Archive& archive, const Coding& coding,
                                                ThreadPool* pool = nullptr);
std::shared_ptr<const LoadedBasis> load_basis(Archive& archive, const Coding& coding,
                                              std::span<const PlaneShape> planes,
                                              ThreadPool* pool = nullptr);
ProfileFile load_profile(Archive& archive, Digest id);
// Returns the profile that the archive uses for such sections of that model, if there is one.
std::optional<ProfileFile> load_chosen_profile(Archive& archive, const ModelIdentity& identity,
                                               const SectionKind& kind);

}  // namespace kvtrie
