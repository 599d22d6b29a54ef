#include "tools/cli/report/conversions.h"

#include "tools/cli/names.h"
#include "tools/cli/terminal/text.h"

namespace kvtrie {

void announce_conversions(Archive& archive, std::span<const SessionEntry> sessions,
                          const Recoding& recoding, const CodingFlags& coding, bool dry_run,
                          Context& context) {
  std::map<Conversion, std::vector<std::string>> names;
  for (const SessionEntry& entry : sessions) {
    survives_damage([&] {
      names[conversion_of(archive, context.runtime(), recoding, archive.read_session(entry))]
          .push_back(entry.name);
    });
  }
  const auto info_of = [&](const std::string& name) {
    return archive.read_info(archive.require_session(name));
  };
  const std::vector<std::string>& wanted = names[Conversion::kWanted];
  if (const auto& some = names[Conversion::kNoModel]; !some.empty()) {
    if (wanted.empty()) context.runtime().models.require_model(info_of(some.front()));
    if (wanted.empty()) {
      fail(ErrorKind::kModelMismatch,
           "the model of {} was never recorded; `kvtrie label` does that", list_names(some));
    }
    context.warn(fmt::format("nothing changes for {}, for want of the model", list_names(some)));
  }
  if (const auto& some = names[Conversion::kNoBasis]; !some.empty()) {
    if (wanted.empty()) refuse_without_basis(some.front());
    context.warn(
        fmt::format("no profile has a basis for {}, so those rows stay exact", list_names(some)));
  }
  if (const auto& some = names[Conversion::kUnfit]; !some.empty())
    context.warn(fmt::format("nothing changes for {}: {}", list_names(some),
                             traits(coding.codec()).what_fits));
  if (const auto& some = names[Conversion::kRowsAreGone]; !some.empty()) {
    context.note(fmt::format("{} will stay unchanged, as the exact rows are gone already",
                             counted(some.size(), "session")));
  }
  if (wanted.empty()) return;
  const std::string subject =
      fmt::format("{} {}", counted(wanted.size(), "session"), dry_run ? "would" : "will");
  if (coding.is_lossy()) {
    context.note(subject +
                 " become lossy, for good, at a divergence that is calibrated and not guaranteed; "
                 "`kvtrie verify --model` measures it");
  } else {
    context.note(fmt::format("{} move to the codec {}", subject, traits(coding.codec()).name));
  }
  coding.warn_of_risk(context, info_of(wanted.front()).identity);
}

}  // namespace kvtrie
