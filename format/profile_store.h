#pragma once

#include "format/archive_writer.h"
#include "format/profile_file.h"
#include "format/workers.h"

namespace kvtrie {

// How new rows are to be coded.
struct CodingOptions {
  int level = kDefaultLevel;
  // Used for the sections that it fits, in place of the archive's choice.
  const ProfileFile* profile = nullptr;

  Effort effort() const { return level == 1 ? Effort::kFastest : Effort::kUsual; }
};

// Stores the profile, or heals it, and makes it the archive's choice for its model.
void store_profile(ArchiveWriter& archive, Workers& workers, const ProfileFile& file);

// For a new segment of this section that begins at position 0. It has no profile if the archive
// has none for it, or a damaged one.
Coding choose_coding(Archive& archive, const CodingOptions& options, const ModelIdentity& identity,
                     const Section& section);

// These throw if the predictor is damaged. Any thread may call them.
const std::vector<Chunk>& predictor_chunks(const Profile& profile, const Coding& coding);
std::shared_ptr<const Predictor> load_predictor(Archive& archive, const Coding& coding);

}  // namespace kvtrie
