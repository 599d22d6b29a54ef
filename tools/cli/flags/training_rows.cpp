#include "tools/cli/flags/training_rows.h"

#include "format/session/verify.h"
#include "tools/engine/fidelity.h"

namespace kvtrie {

void TrainingRows::add(const TrainingInputs& inputs) {
  for (const std::filesystem::path& archive : inputs.archives) add_archive(archive);
  add_caches(inputs.caches);
}

void TrainingRows::add(const Source& file, Rotation rotation) {
  const CacheLayout layout = import_file(file).layout;
  if (trainer_ != nullptr) trainer_->add(file, layout, rotation);
  has_lossy_rows_ = has_lossy_rows_ || can_be_lossy(layout);
  if (!can_be_lossy(layout) || different_tokens(passages_) >= most_tokens_) return;
  if (!scratch_) scratch_ = ArchiveWriter::draft(output_);
  const std::string name = std::to_string(scratch_sessions_++);
  pack_scratch(*scratch_, context_.runtime(), file, name, rotation);
  keep(scratch_, std::array{scratch_->require_session(name)});
}

void TrainingRows::keep(const std::shared_ptr<Archive>& archive,
                        std::span<const SessionEntry> sessions) {
  const size_t known = passages_.size();
  add_passages(archive, sessions, context_.runtime(), most_tokens_, passages_);
  for (Passage& passage : std::span(passages_).subspan(known))
    passage.session.info.identity.rotation = rotation_of(passage.session.info.identity);
}

Rotation TrainingRows::rotation_of(ModelIdentity recorded) const {
  model_.apply_to(recorded);
  return recorded.rotation;
}

// With --model, its sessions and the unrecorded ones that fit it. Without, there must be one
// model.
std::vector<SessionEntry> TrainingRows::sessions_of_model(Archive& archive) {
  std::vector<SessionEntry> sessions;
  for (const SessionEntry& entry : archive.sessions()) {
    const ModelIdentity recorded =
        naming_damage("'" + entry.name + "'", [&] { return archive.read_info(entry).identity; });
    if (!identity_.is_known()) identity_ = recorded;
    if (!recorded.is_known() || recorded.is_same_model(identity_)) {
      sessions.push_back(entry);
    } else if (!model_.settings().path) {
      fail(ErrorKind::kInvalidArgument, "there are sessions of both {} and {}; choose with --model",
           identity_.describe(), recorded.describe());
    }
  }
  return sessions;
}

bool TrainingRows::fits_model(Archive& archive, const Session& session) const {
  if (session.layout.sections.empty() || session.info.is_tokens_only()) return false;
  if (session.info.identity.is_known()) return true;
  SessionReader reader(archive, context_.runtime());
  try {
    model_.check_fit(reader, session);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kModelMismatch && error.kind() != ErrorKind::kUnsupported) throw;
    return false;
  }
  return true;
}

void TrainingRows::add_archive(const std::filesystem::path& path) {
  const std::shared_ptr<Archive> snapshot = context_.open(path.string()).snapshot();
  Archive& archive = *snapshot;
  const std::vector<SessionEntry> sessions = sessions_of_model(archive);
  context_.progress().begin("reading " + path.string(), source_bytes_of(archive, sessions));
  std::vector<SessionEntry> fitting;
  for (const SessionEntry& entry : sessions) {
    try {
      naming_damage("'" + entry.name + "'", [&] {
        const Session session = archive.read_session(entry);
        if (!fits_model(archive, session)) return;
        if (trainer_ != nullptr)
          trainer_->add(archive, session, rotation_of(session.info.identity));
        has_lossy_rows_ |= can_be_lossy(session.layout);
        fitting.push_back(entry);
      });
    } catch (const FreedError&) {
      context_.note(fmt::format("'{}' was evicted meanwhile, and is passed over", entry.name));
    }
  }
  keep(snapshot, fitting);
  if (fitting.empty()) {
    fail(model_.settings().path ? ErrorKind::kModelMismatch : ErrorKind::kInvalidArgument,
         "{} has no caches of {} to train on", path.string(),
         model_.settings().path.value_or("any model"));
  }
}

void TrainingRows::add_caches(const std::vector<std::filesystem::path>& paths) {
  uint64_t total_bytes = 0;
  for (const std::filesystem::path& path : paths) {
    const std::unique_ptr<File> file = context_.files().open(path, Access::kRead);
    model_.check_fit(import_file(*file), path.string());
    total_bytes += file->size();
  }
  context_.progress().begin("reading caches", total_bytes);
  for (const std::filesystem::path& path : paths) {
    const std::unique_ptr<File> file = context_.files().open(path, Access::kRead);
    add(*file, rotation_of(import_file(*file).info.identity));
  }
}

}  // namespace kvtrie
