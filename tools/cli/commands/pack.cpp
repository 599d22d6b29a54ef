#include "tools/cli/flags/engine_flags.h"
#include "tools/cli/flags/pack_inputs.h"
#include "tools/cli/flags/store_flags.h"
#include "tools/cli/report/pack_report.h"
#include "tools/engine/measuring.h"

namespace kvtrie {
namespace {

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
    store_.declare(options);
    engine_.declare_model(options);
  }

  void run(Operands operands, Context& context) override {
    const std::vector<NewSession> inputs = inputs_.find(operands[0], operands.subspan(1), context);
    engine_.resolve(context);
    engine_.prepare_for_trials();
    ModelRunner& runner = engine_.load(context, false);
    store_.coding.load(context, engine_.model());
    IngestPolicy policy = store_.policy(engine_.model());
    if (engine_.has_model() && !no_measure_) policy.measure = measuring_with(runner);

    Repository& repository = context.open(operands[0]);
    const std::shared_ptr<ArchiveWriter> archive = repository.lock(true);
    const IngestReport report = repository.add(*archive, inputs, policy);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (const IngestedSession& session = report.sessions[i]; !session.warning.empty())
        context.notices().warn(owner_of(inputs[i]) + " " + session.warning, session.remedy);
    }
    if (remove_source_) remove_sources(inputs, *archive, context);
    for (const PackResult& result : report.sessions) report_session(context, result);
    report_totals(context, report);
    note_codecs(context, policy.coding, report.sessions);
  }

 private:
  // Each committed session is decoded and compared with its source first.
  static void remove_sources(const std::vector<NewSession>& inputs, Archive& archive,
                             Context& context) {
    uint64_t total_bytes = 0;
    for (const NewSession& input : inputs) total_bytes += input.status->size_bytes;
    context.progress().begin("verifying", total_bytes);
    SessionReader reader(archive, context.runtime());
    for (const NewSession& input : inputs) {
      const std::unique_ptr<File> file = context.files().open(input.path, Access::kRead);
      const FileStatus before = file->status();
      if (!reader.equals(archive.read_session(archive.require_session(input.name)), *file) ||
          context.files().status(input.path) != before) {
        fail(ErrorKind::kIo,
             "{} changed while it was being packed, so it was not removed; try again once it is "
             "written",
             input.path.string());
      }
      context.files().remove(input.path);
    }
    context.progress().end();
  }

  InputFlags inputs_;
  bool remove_source_ = false;
  bool no_measure_ = false;
  StoreFlags store_;
  EngineFlags engine_;
};

}  // namespace

std::unique_ptr<Command> make_pack() { return std::make_unique<Pack>(); }

}  // namespace kvtrie
