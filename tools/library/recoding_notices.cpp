#include "tools/library/recoding_notices.h"

#include "tools/library/phrases.h"

namespace kvtrie {

void announce_recoding(Archive& archive, std::span<const SessionEntry> sessions,
                       const Recoding& recoding, const CodingSpec& coding, bool dry_run,
                       Runtime& runtime, const Notices& notices) {
  std::map<Conversion, std::vector<std::string>> names;
  for (const SessionEntry& entry : sessions) {
    survives_damage([&] {
      names[conversion_of(archive, runtime, recoding, archive.read_session(entry))].push_back(
          entry.name);
    });
  }
  const auto info_of = [&](const std::string& name) {
    return archive.read_info(archive.require_session(name));
  };
  const std::vector<std::string>& wanted = names[Conversion::kWanted];
  if (const auto& some = names[Conversion::kNoModel]; !some.empty()) {
    if (wanted.empty()) runtime.models.require_model(info_of(some.front()));
    if (wanted.empty()) {
      fail(ErrorKind::kModelMismatch, Remedy::kRecordModel, "the model of {} was never recorded",
           list_names(some));
    }
    notices.warn(fmt::format("nothing changes for {}, for want of the model", list_names(some)));
  }
  if (const auto& some = names[Conversion::kNoBasis]; !some.empty()) {
    if (wanted.empty()) refuse_without_basis(some.front());
    notices.warn(
        fmt::format("no profile has a basis for {}, so those rows stay exact", list_names(some)));
  }
  if (const auto& some = names[Conversion::kUnfit]; !some.empty())
    notices.warn(
        fmt::format("nothing changes for {}: {}", list_names(some), coding.codec().what_fits));
  if (const auto& some = names[Conversion::kRowsAreGone]; !some.empty()) {
    notices.note(fmt::format("{} will stay unchanged, as the exact rows are gone already",
                             counted(some.size(), "session")));
  }
  if (wanted.empty()) return;
  const std::string subject =
      fmt::format("{} {}", counted(wanted.size(), "session"), dry_run ? "would" : "will");
  if (coding.is_lossy()) {
    notices.note(subject +
                 " become lossy, for good, at a divergence that is calibrated and not guaranteed");
  } else {
    notices.note(fmt::format("{} move to the codec {}", subject, coding.codec().name));
  }
  coding.tell_risk(info_of(wanted.front()).identity, notices);
}

}  // namespace kvtrie
