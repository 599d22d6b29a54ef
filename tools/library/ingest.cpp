#include <algorithm>
#include <set>

#include "tools/formats/tensors/tensor_states.h"
#include "tools/library/repository.h"

namespace kvtrie {
namespace {

// Each attempt aims below what the last one measured, so the second nearly always passes.
constexpr int kMostAttempts = 5;

// This rolls back a transaction in which a lossy session came out too coarse.
struct TooCoarse : std::exception {};

bool has_text(const IngestedSession& session) {
  return session.info.tokens.value_or(0) != 0 && session.info.has_tokens_in_trie();
}

// One commit of new sessions.
class Ingest {
 public:
  Ingest(Repository& repository, ArchiveWriter& archive, std::span<const NewSession> sessions,
         const IngestPolicy& policy)
      : repository_(repository), archive_(archive), sessions_(sessions), policy_(policy) {}

  // This belongs inside a transaction. It throws TooCoarse if another attempt may do better.
  std::vector<IngestedSession> attempt(bool is_last) {
    uint64_t total_bytes = 0;
    for (const NewSession& session : sessions_) {
      total_bytes += session.bytes != nullptr ? session.bytes->size()
                                              : session.status.value_or(FileStatus()).size_bytes;
    }
    Runtime& runtime = repository_.runtime();
    runtime.progress.begin("packing", total_bytes);
    begin_writer(policy_.model.state_shape());
    std::vector<IngestedSession> results;
    for (size_t i = 0; i < sessions_.size(); ++i) {
      aim_ = measures_[i].aim;
      const NewSession& session = sessions_[i];
      results.push_back(session.bytes != nullptr ? pack(session, *session.bytes, now_ns())
                                                 : pack_file(session));
      if (policy_.replace && !results.back().was_present) remove_stale_sidecars(session);
    }
    runtime.progress.end();
    bool all_settled = true;
    for (size_t i = 0; i < sessions_.size() && policy_.measure; ++i) {
      Measure& measure = measures_[i];
      measure.is_settled = measure.is_settled || settle(sessions_[i], results[i], is_last, measure);
      all_settled = all_settled && measure.is_settled;
      results[i].measured_kl = measure.kl;
    }
    if (!all_settled) throw TooCoarse();
    return results;
  }

 private:
  struct Measure {
    float aim = 1;
    bool is_settled = false;
    std::optional<double> kl;
  };

  // A writer codes all states as matrices of one shape, so another shape takes another writer.
  void begin_writer(std::optional<MatrixShape> state_shape) {
    CodingOptions options = policy_.coding.options();
    options.state_shape = state_shape_ = state_shape;
    writer_ = std::make_unique<SessionWriter>(archive_, repository_.runtime(), options);
  }

  IngestedSession pack_file(const NewSession& session) {
    FileSystem& files = repository_.files();
    const std::unique_ptr<File> file = files.open(session.path, Access::kRead);
    const FileStatus before = session.status.value_or(file->status());
    if (before.is_same_file(archive_.file().status())) refuse_own_archive(session.path);
    const auto check_unchanged = [&] {
      if (file->status() == before && files.status(session.path) == before) return;
      fail(ErrorKind::kIo,
           "{} changed while it was being packed, so nothing was stored; try again once it is "
           "written",
           session.path.string());
    };
    try {
      IngestedSession result = pack(session, *file, before.modified_ns);
      check_unchanged();
      return result;
    } catch (const Error&) {
      // A file that is still being written can cause any error, and this one names the cause.
      check_unchanged();
      throw;
    }
  }

  IngestedSession pack(const NewSession& session, const Source& file, int64_t modified_ns) {
    const std::string owner = owner_of(session);
    if (file.size() == 0) refuse_empty(owner);
    Import import = session.import ? *session.import : import_file(file);
    if (session.tokens) import.give_tokens(*session.tokens, owner);
    policy_.model.check_fit(import, owner);
    describe(session, import);
    import.info.modified_ns =
        session.earlier != nullptr ? session.earlier->modified_ns : modified_ns;
    check_profile(import, owner);
    std::optional<MatrixShape> state_shape = state_shape_in(file, import);
    if (!state_shape) state_shape = policy_.model.state_shape();
    if (state_shape != state_shape_) begin_writer(state_shape);
    writer_->set_aim(aim_);
    IngestedSession result{import.pack(file, *writer_, policy_.replace, session.surprisals)};
    if (result.info.is_lossy() && result.shared_tokens < session.decoded_tokens)
      throw DecodedRowsNotFound();
    if (import.info.format == kOpaqueFormat && has_archive_magic(file)) {
      result.warning = "is itself an archive, and is stored as opaque bytes";
      result.remedy = Remedy::kCopyInto;
    } else if (session.sidecar_of.empty()) {
      result.warning = import.warning;
    }
    return result;
  }

  // Completes what the file tells of itself with what the caller and the model tell.
  void describe(const NewSession& session, Import& import) const {
    SessionInfo& info = import.info;
    info.name = session.name;
    info.stored_s = session.earlier != nullptr ? session.earlier->stored_s : now_s();
    // What the file shows of a context shift outweighs what the caller says.
    if (session.origin && info.origin != Origin::kShifted) info.origin = *session.origin;
    if (info.identity.rotation == Rotation::kUnknown && import.llama &&
        import.llama->is_quantised())
      info.identity.rotation = session.rotation;
    policy_.model.apply_to(info.identity);
    info.labels = session.labels;
    info.labels.insert(policy_.labels.begin(), policy_.labels.end());
    if (!session.sidecar_of.empty()) info.labels[kSidecarLabel] = session.sidecar_of;
    record_factors(session.rope_factors, info);
  }

  void check_profile(const Import& import, std::string_view owner) const {
    const std::string why =
        has_rows(import.layout) ? policy_.coding.misfit(import.info.identity, import.layout) : "";
    if (why.empty()) return;
    const std::string trouble = policy_.coding.describe_misfit(owner, why);
    if (policy_.requires_profile_fit)
      fail(ErrorKind::kModelMismatch, Remedy::kTrainProfile, "{}", trouble);
    repository_.notices().warn(trouble, Remedy::kTrainProfile);
  }

  // The sidecars of the save that was replaced would be wrong beside the new one, unless that
  // has them too.
  void remove_stale_sidecars(const NewSession& session) {
    for (const SessionEntry& sidecar : sidecars_of(archive_, session.name)) {
      const bool is_beside = session.bytes == nullptr &&
                             repository_.files().status(session.path.string() +
                                                        sidecar.name.substr(session.name.size()));
      if (!names_.contains(sidecar.name) && !is_beside) writer_->remove(sidecar.name);
    }
  }

  // Returns false if the session needs finer steps.
  bool settle(const NewSession& session, const PackResult& result, bool is_last, Measure& measure) {
    const SessionInfo& info = result.info;
    const bool is_new = !result.was_present || policy_.replace;
    if (!info.is_lossy() || !is_llama_format(info.format) || !is_new) return true;
    const std::unique_ptr<File> file =
        session.bytes == nullptr ? repository_.files().open(session.path, Access::kRead) : nullptr;
    Divergence found;
    try {
      found = policy_.measure(archive_, info, file ? *file : *session.bytes);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kIo || error.kind() == ErrorKind::kInterrupted) throw;
      repository_.notices().warn(
          fmt::format("the divergence of '{}' is not measured: {}", info.name, error.what()),
          remedy_of(error));
      return true;
    }
    measure.kl = found.mean_kl;
    const double bound = policy_.coding.most_divergence(found.floor_kl);
    if (found.mean_kl <= bound) return true;
    require_above_floor(bound, found.floor_kl);
    if (is_last) {
      fail(ErrorKind::kUnsupported, Remedy::kAllowMoreDivergence,
           "'{}' stays at a KL of {:.2g}, above {:.2g}, so nothing was stored", info.name,
           *measure.kl, bound);
    }
    measure.aim *= finer_aim(found, bound);
    return false;
  }

  static std::set<std::string> checked_names(std::span<const NewSession> sessions) {
    std::set<std::string> names;
    for (const NewSession& session : sessions) {
      check_new_name(session.name);
      if (!names.insert(session.name).second)
        fail(ErrorKind::kInvalidArgument, "two sessions would be named '{}'", session.name);
    }
    return names;
  }

  Repository& repository_;
  ArchiveWriter& archive_;
  std::span<const NewSession> sessions_;
  const IngestPolicy& policy_;
  std::set<std::string> names_ = checked_names(sessions_);
  std::vector<Measure> measures_ = std::vector<Measure>(sessions_.size());
  std::unique_ptr<SessionWriter> writer_;
  std::optional<MatrixShape> state_shape_;  // that `writer_` codes with
  float aim_ = 1;                           // for the session that is being packed
};

}  // namespace

std::string owner_of(const NewSession& session) {
  return session.bytes != nullptr ? fmt::format("'{}'", session.name) : session.path.string();
}

void refuse_empty(std::string_view owner) {
  fail(ErrorKind::kCorrupt, "{} is empty; the save that wrote it failed, so save it again", owner);
}

void refuse_own_archive(const std::filesystem::path& path) {
  fail(ErrorKind::kInvalidArgument, "{} is the archive itself, and cannot be packed into it",
       path.string());
}

IngestReport Repository::add(std::span<const NewSession> sessions, const IngestPolicy& policy) {
  return add(*lock(true), sessions, policy);
}

IngestReport Repository::add(ArchiveWriter& archive, std::span<const NewSession> sessions,
                             const IngestPolicy& policy) {
  Ingest ingest(*this, archive, sessions, policy);
  IngestReport report;
  for (int attempt = 1;; ++attempt) {
    try {
      report.bytes_added = archive.transact([&] {
        // The uses go first, so that a conversation's next turn takes them over.
        write_uses(archive);
        report.sessions = ingest.attempt(attempt == kMostAttempts);
        const uint64_t size_bytes = archive.size_bytes();
        if (std::ranges::any_of(report.sessions, has_text)) store_vocabulary(archive, policy.model);
        report.vocabulary_bytes = archive.size_bytes() - size_bytes;
      });
      pending_uses_.clear();
      return report;
    } catch (const TooCoarse&) {
      notices().note("the measured divergence is above the setting, so finer steps are tried");
    }
  }
}

}  // namespace kvtrie
