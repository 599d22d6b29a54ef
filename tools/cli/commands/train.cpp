#include <algorithm>
#include <chrono>

#include "format/session/verify.h"
#include "format/train/profile_trainer.h"
#include "tools/cli/flags/engine_flags.h"
#include "tools/cli/paths.h"
#include "tools/cli/terminal/json.h"
#include "tools/cli/terminal/text.h"
#include "tools/engine/fidelity.h"
#include "tools/engine/module.h"
#include "tools/engine/stopwatch.h"
#include "tools/engine/training/lossy_training.h"
#include "tools/engine/training/training_text.h"
#include "tools/formats/cache_format.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

// Ample for the widest predictor, and a few minutes of a small model's prefill.
constexpr uint32_t kUsualTextTokens = 49152;
constexpr uint32_t kUsualPassageTokens = 4096;

struct Inputs {
  std::vector<fs::path> caches;
  std::vector<fs::path> archives;
  std::vector<std::pair<fs::path, std::string>> texts;
};

class LlamaModel final : public TrainedModel {
 public:
  LlamaModel(Conversation& conversation, const LinearAlgebra& algebra, ProgressToken& progress)
      : conversation_(conversation), algebra_(algebra), progress_(progress) {}

  void start(size_t room) override { conversation_.start(static_cast<uint32_t>(room), nullptr); }
  void restore(Archive& archive, Runtime& runtime, const Session& session, size_t room) override {
    SessionReader reader(archive, runtime);
    const StoredState stored = StoredState::read(reader, session);
    restore_for_measuring(conversation_, archive, runtime, stored, stored.cached_tokens, room);
  }
  void append(std::span<const Token> tokens) override {
    seconds_ += seconds_for([&] {
      conversation_.append(tokens,
                           [&](size_t count) { progress_.advance(count, WorkUnit::kTokens); });
    });
  }
  std::vector<float> predict(std::span<const Token> tokens) override {
    return conversation_.predict(tokens);
  }
  std::vector<PlaneGradient> probe(std::span<const Token> tokens, float temperature) override {
    return conversation_.probe(tokens, temperature, algebra_);
  }
  ByteView save() override { return conversation_.save(); }
  size_t batch_tokens() const override { return conversation_.batch_tokens(); }
  bool has_digit(Token token) const override {
    return conversation_.engine().text_of(token, false).find_first_of("0123456789") !=
           std::string::npos;
  }
  Rotation rotation() const override { return conversation_.rotation(); }

  double prefill_seconds() const { return seconds_; }

 private:
  Conversation& conversation_;
  const LinearAlgebra& algebra_;
  ProgressToken& progress_;
  double seconds_ = 0;
};

class Train final : public Command {
 public:
  Usage usage() const override {
    return {"-o P.kvp [--model GGUF] INPUT...", 1, SIZE_MAX,
            "Fits a profile, with which `pack --profile` makes that model's caches smaller. An "
            "input is a\n"
            "cache file, an archive, a text, a file of chats, or a folder of these. Only "
            "texts and\n"
            "chats are run through the model; otherwise --model gives the identity and the RoPE "
            "settings.\n"
            "One profile serves every level, quality and cache type. The lossy codec needs one "
            "from text.",
            "kvtrie train -o model.kvp --model model.gguf manual.txt chats.jsonl"};
  }

  void declare(Options& options) override {
    options.text("output,o", "P.kvp", output_, "the profile to write");
    options.flag("force,f", force_, "overwrite it");
    options.number("max-tokens", most_tokens_, 1U, 1U << 30,
                   "train on no more (default: all that caches have, and 49152 of text)");
    options.choice(
        "codec", {"exact", "lossy"}, [this](size_t i) { wants_lossy_ = i == 1; },
        "exact leaves out what only the lossy codec needs; lossy fails if that cannot be fitted "
        "(default: both, where text is given)");
    engine_.declare(options);
  }

  void run(Operands operands, Context& context) override {
    const auto start = std::chrono::steady_clock::now();
    if (!output_) fail(ErrorKind::kInvalidArgument, "train needs -o P.kvp, the profile to write");
    const std::string path = *output_;
    check_output(context.files(), path, force_);
    const std::unique_ptr<File> output = context.files().create(path);
    Inputs inputs;
    for (const std::string& operand : operands) add_input(operand, path, inputs, context);
    if (wants_lossy_ == true && inputs.texts.empty())
      fail(ErrorKind::kInvalidArgument,
           "the lossy codec is trained on text, through the model; give text files and --model");
    engine_.engine_options().full_window = true;
    engine_.engine_options().probed = wants_lossy_ != false;
    identity_ = engine_.load(context, !inputs.texts.empty()).model().identity();
    ProfileTrainer trainer(engine_.model().hints(), load_regression(), context.runtime());
    if (most_tokens_) trainer.set_most_rows(*most_tokens_);
    for (const fs::path& archive : inputs.archives) add_archive(archive, trainer, context);
    add_caches(inputs.caches, trainer, context);
    const double prefill_seconds = inputs.texts.empty() ? 0 : add_texts(inputs, trainer, context);

    context.progress().begin("fitting", trainer.work(), WorkUnit::kPlanes);
    ProfileFile profile = trainer.fit(identity_);
    if (lossy_) {
      if (!lossy_->finish(profile))
        pass_over_lossy("this model's attention cannot be probed, with these flags", context);
      lossy_.reset();
    }
    context.progress().end();
    const uint64_t size_bytes = profile.write(*output);
    output->sync();
    if (!output->publish(force_)) refuse_existing(path);
    context.files().sync_name(path);

    if (2 * trainer.rows() < trainer.ample_rows())
      context.note(fmt::format("{} tokens would give a better profile", trainer.ample_rows()));
    if (context.wants_json()) {
      const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
      context.print_json({{"profile_bytes", size_bytes},
                          {"tokens", trainer.rows()},
                          {"lossy", !profile.profile().calibration.empty()},
                          {"prefill_seconds", prefill_seconds},
                          {"seconds", seconds.count()}});
    }
    context.report(fmt::format("Wrote {} ({}) for {}, from {}", path, human_size(size_bytes),
                               identity_.describe(), counted(trainer.rows(), "token")));
  }

 private:
  void add_input(const fs::path& path, const std::string& output, Inputs& inputs,
                 Context& context) const {
    if (std::error_code ignored; !fs::is_directory(path, ignored))
      return add_file(path, output, inputs, context);
    const std::vector<fs::path> files = files_in(path, context);
    if (files.empty()) fail(ErrorKind::kInvalidArgument, "{} has no files", path.string());
    for (const fs::path& file : files) {
      try {
        add_file(file, output, inputs, context);
      } catch (const Error& error) {
        if (error.kind() == ErrorKind::kIo || error.kind() == ErrorKind::kInterrupted) throw;
        context.warn(fmt::format("{}; it is left out", error.what()));
      }
    }
  }

  void add_file(const fs::path& path, const std::string& output, Inputs& inputs,
                Context& context) const {
    const std::unique_ptr<File> file = context.files().open(path, Access::kRead);
    const std::optional<FileStatus> taken = context.files().status(output);
    if (taken && taken->is_same_file(file->status()))
      fail(ErrorKind::kInvalidArgument, "{} is both an input and the output", path.string());
    if (file->size() == 0) fail(ErrorKind::kInvalidArgument, "{} is empty", path.string());
    if (has_archive_magic(*file)) return inputs.archives.push_back(path);
    const LlamaReading reading = read_llama_state(*file);
    if (reading.state) return inputs.caches.push_back(path);
    if (reading.cut_short) fail(ErrorKind::kCorrupt, "{} is a truncated cache", path.string());
    if (!reading.problem.empty())
      fail(ErrorKind::kUnsupported, "{} looks like a cache, but {}", path.string(),
           reading.problem);
    if (const Import import = import_file(*file); import.info.format != "opaque") {
      if (import.layout.sections.empty())
        fail(ErrorKind::kUnsupported, "{} has no K and V to train on", path.string());
      return inputs.caches.push_back(path);
    }
    if (!engine_.has_model()) {
      fail(ErrorKind::kInvalidArgument, "{} is no cache, and training on text needs --model",
           path.string());
    }
    inputs.texts.emplace_back(path, read_text_file(path));
  }

  Rotation rotation_of(ModelIdentity recorded) const {
    engine_.model().apply_to(recorded);
    return recorded.rotation;
  }

  // With --model, its sessions and the unrecorded ones that fit it. Without, there must be one
  // model.
  std::vector<SessionEntry> sessions_of_model(Archive& archive) {
    std::vector<SessionEntry> sessions;
    for (const SessionEntry& entry : archive.sessions()) {
      const ModelIdentity recorded =
          naming_damage("'" + entry.name + "'", [&] { return archive.read_info(entry).identity; });
      if (!identity_.is_known()) identity_ = recorded;
      if (!recorded.is_known() || recorded.is_same_model(identity_)) {
        sessions.push_back(entry);
      } else if (!engine_.has_model()) {
        fail(ErrorKind::kInvalidArgument,
             "there are sessions of both {} and {}; choose with --model", identity_.describe(),
             recorded.describe());
      }
    }
    return sessions;
  }

  bool fits_model(Archive& archive, const Session& session, Context& context) const {
    if (session.layout.sections.empty() || session.info.is_tokens_only()) return false;
    if (session.info.identity.is_known()) return true;
    SessionReader reader(archive, context.runtime());
    try {
      engine_.model().check_fit(reader, session);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kModelMismatch && error.kind() != ErrorKind::kUnsupported)
        throw;
      return false;
    }
    return true;
  }

  void add_archive(const fs::path& path, ProfileTrainer& trainer, Context& context) {
    Archive& archive = context.read(path.string());
    const std::vector<SessionEntry> sessions = sessions_of_model(archive);
    context.progress().begin("reading " + path.string(), source_bytes_of(archive, sessions));
    bool any = false;
    for (const SessionEntry& entry : sessions) {
      try {
        naming_damage("'" + entry.name + "'", [&] {
          const Session session = archive.read_session(entry);
          if (!fits_model(archive, session, context)) return;
          trainer.add(archive, session, rotation_of(session.info.identity));
          any = true;
        });
      } catch (const FreedError&) {
        context.note(fmt::format("'{}' was evicted meanwhile, and is passed over", entry.name));
      }
    }
    if (!any) {
      fail(engine_.has_model() ? ErrorKind::kModelMismatch : ErrorKind::kInvalidArgument,
           "{} has no caches of {} to train on", path.string(),
           engine_.model().settings().path.value_or("any model"));
    }
  }

  void add_caches(const std::vector<fs::path>& paths, ProfileTrainer& trainer,
                  Context& context) const {
    uint64_t total_bytes = 0;
    for (const fs::path& path : paths) {
      const std::unique_ptr<File> file = context.files().open(path, Access::kRead);
      engine_.model().check_fit(import_file(*file), path.string());
      total_bytes += file->size();
    }
    context.progress().begin("reading caches", total_bytes);
    for (const fs::path& path : paths) {
      const std::unique_ptr<File> file = context.files().open(path, Access::kRead);
      const Import import = import_file(*file);
      trainer.add(*file, import.layout, rotation_of(import.info.identity));
    }
  }

  void pass_over_lossy(std::string_view why, Context& context) const {
    if (wants_lossy_ == true)
      fail(ErrorKind::kUnsupported, "the lossy codec cannot be trained: {}", why);
    context.note(fmt::format("the profile is for the exact codec only: {}", why));
  }

  // Returns the seconds that the prefill took.
  double add_texts(const Inputs& inputs, ProfileTrainer& trainer, Context& context) {
    const LinearAlgebra& algebra = load_linear_algebra(context.runtime().pool.threads());
    ModelRunner& runner = engine_.runner();
    TrainingText text(runner.engine(), runner.context_tokens(kUsualPassageTokens));
    for (const auto& [path, content] : inputs.texts) text.add(path, content);
    passages_ = text.choose(most_tokens_.value_or(kUsualTextTokens));
    size_t total_tokens = 0;
    size_t longest = 0;
    for (const std::vector<Token>& passage : passages_) {
      total_tokens += passage.size();
      longest = std::max(longest, passage.size());
    }
    LlamaModel& model = model_.emplace(runner.conversation(), algebra, context.progress());
    if (wants_lossy_ != false && longest < LossyTraining::kLeastPassageTokens) {
      pass_over_lossy(fmt::format("no text or chat fills a context of {} tokens",
                                  LossyTraining::kLeastPassageTokens),
                      context);
    } else if (wants_lossy_ != false) {
      lossy_.emplace(model, trainer, algebra, passages_, output_.value_or(""), context.runtime());
    }
    context.progress().begin("prefilling", total_tokens, WorkUnit::kTokens);

    add_passages(model, passages_, trainer, lossy_ ? &*lossy_ : nullptr);

    return model.prefill_seconds();
  }

  std::optional<std::string> output_;
  bool force_ = false;
  std::optional<uint32_t> most_tokens_;
  std::optional<bool> wants_lossy_;
  EngineFlags engine_;
  ModelIdentity identity_;
  std::vector<std::vector<Token>> passages_;
  std::optional<LlamaModel> model_;
  std::optional<LossyTraining> lossy_;
};

}  // namespace

std::unique_ptr<Command> make_train() { return std::make_unique<Train>(); }

}  // namespace kvtrie
