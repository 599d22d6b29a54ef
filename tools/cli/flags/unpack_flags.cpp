#include "tools/cli/flags/unpack_flags.h"

#include "tools/cli/report/engine_report.h"

namespace kvtrie {

void UnpackFlags::declare(Options& options) {
  options.number("prefix", settings_.prefix_tokens, 1U, kMaxRows, "only the first N tokens");
  options.choice(
      "as", {kExportFormats.begin(), kExportFormats.end()},
      [this](size_t i) { settings_.format = kExportFormats[i]; },
      "write plain tensors of heads x tokens x channels, or a slot file of that version");
  options.number("streams", settings_.streams, 1U, uint32_t{kMaxSections},
                 "for a server with -np N, or with 1 for a unified cache");
  options.choice(
      "transpose-v", {"off", "on"}, [this](size_t i) { settings_.transposed = i == 1; },
      "on is for a server without flash attention");
  options.text("for", "FILE", settings_.sample,
               "take the version, streams and layout from any slot file that the server wrote");
  engine_.declare(options);
}

void UnpackFlags::load(Context& context) {
  engine_.resolve(context);
  engine_.load(context, false);
  export_.emplace(settings_, engine_.model(), context.files(), context.notices());
}

void UnpackFlags::write(Archive& archive, SessionReader& reader, const Session& session,
                        const OpenSink& open, Context& context) {
  refuse_if_it_needs_model(context.runtime(), session.info);
  session.info.is_tokens_only() ? recompute(archive, session.info.name, open, context)
                                : export_->write(reader, session, open);
}

void UnpackFlags::recompute(Archive& archive, const std::string& name, const OpenSink& open,
                            Context& context) {
  ModelRunner& runner = engine_.runner();
  StoredState stored = runner.read_named(archive, name);
  stored.tokens.resize(
      std::min<size_t>(stored.tokens.size(), settings_.prefix_tokens.value_or(kMaxRows)));
  runner.compute(stored, false);
  const ByteView bytes = runner.conversation().save();
  warn_recomputed(context, name);
  if (!converts()) return open(bytes.size()).write(0, bytes);
  // Conversions read from an archive.
  const std::unique_ptr<ArchiveWriter> scratch =
      ArchiveWriter::draft(scratch_path(), context.files());
  const Session session = pack_scratch(*scratch, context.runtime(), MemorySource(bytes), name,
                                       runner.conversation().rotation());
  SessionReader reader(*scratch, context.runtime());
  export_->write(reader, session, open);
}

}  // namespace kvtrie
