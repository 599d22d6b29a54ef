#include <algorithm>
#include <map>

#include "tools/cli/flags/pack_inputs.h"
#include "tools/cli/measured_commit.h"
#include "tools/cli/names.h"
#include "tools/cli/report/pack_report.h"
#include "tools/formats/cache_format.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse_changed(const fs::path& path, std::string_view outcome) {
  fail(ErrorKind::kIo, "{} changed while it was being packed, so {}; try again once it is written",
       path.string(), outcome);
}

class Pack final : public Command {
 public:
  Usage usage() const override {
    return {
        "ARCHIVE INPUT...", 1, SIZE_MAX,
        "Adds files, or the files in a folder, as sessions, and creates the archive if need be. A "
        "session\n"
        "is named after its file, or its path inside the folder. Either all are added or none is.\n"
        "Packing the same bytes again adds nothing, but heals any damage to them.",
        "kvtrie pack chats.kvt slots/ --model model.gguf"};
  }

  void declare(Options& options) override {
    inputs_.declare(options);
    options.flag("remove-source", remove_source_,
                 "delete each input once it is committed and verified");
    options.flag("no-measure", no_measure_,
                 "do not run --model to measure what the lossy codec did");
    run_.declare_storing(options);
  }

  void run(Operands operands, Context& context) override {
    const std::vector<PackInput> inputs = inputs_.find(operands[0], operands.subspan(1), context);
    run_.identify_model(context, false);
    uint64_t total_bytes = 0;
    for (const PackInput& input : inputs) total_bytes += input.status.size_bytes;

    ArchiveWriter& archive = context.write(operands[0], true);
    std::vector<PackResult> results;
    PackJob job{.count = inputs.size(),
                .total_bytes = total_bytes,
                .pack = [&](size_t i, SessionWriter& writer) {
                  if (i == 0) warnings_.clear();
                  return pack(inputs[i], archive, writer, context);
                }};
    if (model_.model() && !no_measure_)
      job.open = [&](size_t i) { return context.files().open(inputs[i].path, Access::kRead); };
    const uint64_t bytes_added = commit_measured(run_, archive, job, results, context);
    for (const std::string& warning : warnings_) context.warn(warning);
    if (remove_source_) remove_sources(inputs, total_bytes, archive, context);
    for (const PackResult& result : results) report_session(context, result);
    report_totals(context, results, bytes_added);
    note_codecs(context, store_.coding, results);
  }

 private:
  PackResult pack(const PackInput& input, ArchiveWriter& archive, SessionWriter& writer,
                  Context& context) {
    const std::unique_ptr<File> file = context.files().open(input.path, Access::kRead);
    const auto check_unchanged = [&] {
      const std::optional<FileStatus> now = context.files().status(input.path);
      if (file->status() != input.status || now != input.status)
        refuse_changed(input.path, "nothing was stored");
    };
    Import import = import_file(*file);
    check_unchanged();
    if (input.tokens) import.give_tokens(*input.tokens, input.path.string());
    model_.check_fit(import, input.path.string());
    SessionInfo& info = import.info;
    info.name = input.name;
    info.modified_ns = input.status.modified_ns;
    info.stored_s = now_s();
    info.labels = input.labels;
    info.labels.insert(store_.labels.begin(), store_.labels.end());
    model_.apply_to(info.identity);
    store_.coding.check_fit(info.identity, import.layout, input.path.string());
    if (!input.sidecar_of.empty()) {
      info.labels[kSidecarLabel] = input.sidecar_of;
    } else if (!import.warning.empty()) {
      warnings_.push_back(fmt::format("{} {}", input.path.string(), import.warning));
    }
    PackResult result = import.pack(*file, writer, store_.replace);
    check_unchanged();
    // The old save's sidecars would be wrong beside the new one. Its own are packed after it.
    for (const SessionEntry& stale : sidecars_of(archive, input.name)) {
      if (!result.was_present && store_.replace &&
          !context.files().status(input.path.native() + stale.name.substr(input.name.size()))) {
        writer.remove(stale.name);
      }
    }
    return result;
  }

  // Each committed session is decoded and compared with its source first.
  static void remove_sources(const std::vector<PackInput>& inputs, uint64_t total_bytes,
                             ArchiveWriter& archive, Context& context) {
    context.progress().begin("verifying", total_bytes);
    SessionReader reader(archive, context.runtime());
    for (const PackInput& input : inputs) {
      const std::unique_ptr<File> file = context.files().open(input.path, Access::kRead);
      const FileStatus before = file->status();
      if (!reader.equals(archive.read_session(archive.require_session(input.name)), *file) ||
          context.files().status(input.path) != before) {
        refuse_changed(input.path, "it was not removed");
      }
      context.files().remove(input.path);
    }
    context.progress().end();
  }

  InputFlags inputs_;
  bool remove_source_ = false;
  bool no_measure_ = false;
  EngineRun run_;
  const StoreFlags& store_ = run_.store_flags();
  const ModelFlags& model_ = run_.model();
  std::vector<std::string> warnings_;
};

}  // namespace

std::unique_ptr<Command> make_pack() { return std::make_unique<Pack>(); }

}  // namespace kvtrie
