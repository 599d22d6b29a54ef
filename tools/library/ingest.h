#pragma once

#include "tools/library/coding_spec.h"
#include "tools/library/model_spec.h"

namespace kvtrie {

using Labels = std::map<std::string, std::string>;

// A cache that is to be stored.
struct NewSession {
  std::string name;
  // The cache is the file at `path`, unless `bytes` is set.
  std::filesystem::path path;
  const Source* bytes = nullptr;
  // If this is set, the file must not have changed since it had that status.
  std::optional<FileStatus> status;
  // A caller that has imported the bytes already may pass the result, so that they are read once.
  std::optional<Import> import;
  std::optional<std::vector<Token>> tokens;  // These are for a file that has none of its own.
  Labels labels;
  std::string sidecar_of;
  // A session that is only coded anew keeps these times, and so its place in the order of eviction.
  const SessionInfo* earlier = nullptr;

  // The rest is what only the program that computed the cache knows.
  std::optional<Origin> origin;
  Rotation rotation = Rotation::kUnknown;  // This counts only if the cache is quantised.
  RopeFactors rope_factors = RopeFactors::kUnknown;
  Surprisals surprisals;
  // This many first rows may have been decoded from lossy ones. A lossy session must share them
  // all, or else they would be quantised twice, and DecodedRowsNotFound is thrown.
  uint32_t decoded_tokens = 0;
};

struct DecodedRowsNotFound : std::exception {};

// How the sessions of one commit are stored.
struct IngestPolicy {
  using Measure = std::function<Divergence(Archive&, const SessionInfo&, const Source& original)>;

  const ModelSpec& model;
  const CodingSpec& coding;
  // This lets a session take the place of one that has its name and other bytes.
  bool replace = false;
  Labels labels;  // Every session gets these, unless it has its own under the same key.
  // Otherwise a cache that the profile does not fit is stored without it, with a warning.
  bool requires_profile_fit = true;
  // If this is set, it returns the mean KL divergence of a new lossy session from its original. A
  // session that is worse than its setting allows is packed again with finer steps.
  Measure measure;
};

struct IngestedSession : PackResult {
  // This follows the name of the file, if not all of it was understood.
  std::string warning;
  Remedy remedy = Remedy::kNone;
};

struct IngestReport {
  std::vector<IngestedSession> sessions;
  uint64_t bytes_added = 0;
  uint64_t vocabulary_bytes = 0;  // This is the part of those that is stored once for a model.
};

// Returns how messages name the cache: by its path, or else by its session's name.
std::string owner_of(const NewSession& session);

// A caller that finds either of these before it takes the lock refuses the input in the same words.
[[noreturn]] void refuse_empty(std::string_view owner);
[[noreturn]] void refuse_own_archive(const std::filesystem::path& path);

}  // namespace kvtrie
