#include <algorithm>
#include <chrono>

#include "tools/cli/flags/engine_flags.h"
#include "tools/cli/flags/training_rows.h"
#include "tools/cli/paths.h"
#include "tools/cli/terminal/json.h"
#include "tools/cli/terminal/text.h"
#include "tools/engine/lossy_check.h"
#include "tools/engine/module.h"
#include "tools/engine/training/gradient_training.h"
#include "tools/engine/training/llama_model.h"
#include "tools/engine/training/probe_training.h"
#include "tools/engine/training/training_text.h"
#include "tools/formats/cache_format.h"

namespace kvtrie {
namespace {

// Ample for the widest predictor, and a few minutes of a small model's prefill.
constexpr uint32_t kUsualTextTokens = 49152;
constexpr uint32_t kUsualPassageTokens = 4096;

// Gradients do not pass through blocks of experts or through recurrent layers.
bool is_dense(const GgufModel& model) {
  return model.number("expert_count") == 0 &&
         std::ranges::none_of(model.tensors, [](const auto& pair) {
           return pair.first.find(".ssm_") != std::string::npos ||
                  pair.first.find(".shortconv.") != std::string::npos;
         });
}

class Train final : public Command {
 public:
  Usage usage() const override {
    return {"-o P.kvp [--model GGUF] INPUT...", 1, SIZE_MAX,
            "Fits a profile, with which `pack --profile` makes that model's caches smaller. An "
            "input is a\n"
            "cache file, an archive, a text, a file of chats, or a folder of these. Texts and "
            "chats are run\n"
            "through the model. So are probes for the lossy codec, which is trained where a text "
            "is given, or\n"
            "with --codec lossy. Otherwise --model gives only the identity and the RoPE settings.\n"
            "One profile serves every level, quality and cache type.",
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
    options.text("from", "P.kvp", source_,
                 "fit nothing, but calibrate this profile of another quantisation of the model");
    engine_.declare(options);
  }

  void run(Operands operands, Context& context) override {
    const auto start = std::chrono::steady_clock::now();
    if (!output_) fail(ErrorKind::kInvalidArgument, "train needs -o P.kvp, the profile to write");
    const std::string path = *output_;
    check_output(context.files(), path, force_);
    const std::unique_ptr<File> output = context.files().create(path);
    for (const std::string& word : operands) {
      require(
          !word.starts_with('-') || word == "-" || context.files().status(word),
          fmt::format("there is no file {}; a server's flags after -- need --server PATH", word));
    }
    engine_.resolve(context);
    const TrainingInputs inputs =
        read_training_inputs(operands, path, engine_.has_model(), context);
    if ((wants_lossy_ == true || source_) && !engine_.has_model())
      fail(ErrorKind::kInvalidArgument,
           "the lossy codec is trained through the model, on its caches or on text; give --model");
    if (source_ && wants_lossy_ == false)
      fail(ErrorKind::kInvalidArgument,
           "--from calibrates the lossy codec, so it cannot be --codec exact");
    is_lossy_ = wants_lossy_.value_or(source_ || !inputs.texts.empty());
    engine_.engine_options().full_window = true;
    engine_.engine_options().probed = is_lossy_ && !source_ && !inputs.texts.empty();
    identity_ = engine_.load(context, !inputs.texts.empty()).model().identity();
    const ProfileFile profile = source_ ? recalibrate(inputs, context) : train(inputs, context);
    const uint64_t rows = profile.profile().rows;
    const float floor = floor_of(profile.profile().calibration);
    context.progress().end();
    const uint64_t size_bytes = profile.write(*output);
    output->sync();
    if (!output->publish(force_)) refuse_existing(path);
    context.files().sync_name(path);

    if (2 * rows < ample_rows_)
      context.note(fmt::format("{} tokens would give a better profile", ample_rows_));
    if (context.wants_json()) {
      const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
      context.print_json({{"profile_bytes", size_bytes},
                          {"tokens", rows},
                          {"lossy", !profile.profile().calibration.empty()},
                          {"gradients", has_gradients_},
                          {"floor_kl", floor != 0 ? json_of(floor) : Json()},
                          {"prefill_seconds", prefill_seconds_},
                          {"seconds", seconds.count()}});
    }
    context.report(fmt::format(
        "Wrote {} ({}) for {}, from {}{}", path, human_size(size_bytes), identity_.describe(),
        counted(rows, "token"),
        floor != 0 ? fmt::format("; the engine's noise floor is a KL of {:.2g}", floor) : ""));
  }

 private:
  ProfileFile train(const TrainingInputs& inputs, Context& context) {
    ProfileTrainer trainer(engine_.model().hints(), load_regression(), context.runtime());
    algebra_ = &load_linear_algebra(context.runtime().pool.threads());
    if (most_tokens_) trainer.set_most_rows(*most_tokens_);
    if (!inputs.texts.empty()) read_texts(inputs);
    if (wants_lossy_ == true && !texts_.empty() && !makes_lossy_rows(engine_.runner()))
      refuse_lossy(kWhatCanBeLossy);
    TrainingRows rows(engine_.model(), &trainer, *output_, context);
    if (is_lossy_ && !can_use_gradients()) rows.keep_passages(most_passage_tokens());
    rows.add(inputs);
    identity_ = rows.identity();
    std::optional<GradientTraining> gradients;
    if (is_lossy_ && can_use_gradients())
      gradients.emplace(model(context), trainer, *algebra_, texts_, *output_, context.runtime());
    if (gradients || (!is_lossy_ && !texts_.empty())) {
      begin_prefill(context);
      prefill_passages(model(context), texts_, trainer, gradients ? &*gradients : nullptr);
    } else {
      prefill_texts(rows, context);
    }
    prefill_seconds_ = model_ ? model_->prefill_seconds() : 0;
    context.progress().begin("fitting", trainer.work(), WorkUnit::kPlanes);
    ProfileFile profile = fit_predictors(trainer, context);
    ample_rows_ = trainer.ample_rows();
    has_gradients_ = gradients && gradients->finish(profile);
    if (!is_lossy_ || has_gradients_) return profile;
    // Whether the model's attention has gradients, with these flags, shows only in trying.
    if (gradients) {
      gradients.reset();
      rows.leave_trainer();
      rows.keep_passages(most_passage_tokens());
      prefill_texts(rows, context);
    }
    try {
      if (!rows.has_lossy_rows()) fail(ErrorKind::kUnsupported, "{}", kWhatCanBeLossy);
      ProbeTraining training(model(context), rows.passages(), journal_, *output_,
                             context.runtime());
      training.fit(trainer, *algebra_, profile);
      training.calibrate(profile, engine_.model().state_shape());
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kUnsupported) throw;
      if (wants_lossy_) refuse_lossy(error.what());
      context.note(fmt::format("the profile is for the exact codec only: {}", error.what()));
      profile = copy_of(profile, identity_, {PredictorRole::kExact});
    }
    return profile;
  }

  [[noreturn]] static void refuse_lossy(std::string_view why) {
    fail(ErrorKind::kUnsupported, "the lossy codec cannot be trained: {}", why);
  }

  // The lossy codec can do with fewer tokens than a wide model's exact predictors need.
  ProfileFile fit_predictors(ProfileTrainer& trainer, Context& context) const {
    if (trainer.work() != 0) return trainer.fit(identity_);
    const bool suffices = trainer.rows() >= kLeastPassageTokens;
    if (wants_lossy_ != true) {
      if (is_lossy_ && suffices)
        context.note("these tokens are enough for a profile that is only for --codec lossy");
      return trainer.fit(identity_);
    }
    if (!suffices) {
      fail(ErrorKind::kInvalidArgument,
           "there are only {} different tokens to train on; the lossy codec needs at least {}; "
           "lossy rows do not count",
           trainer.rows(), kLeastPassageTokens);
    }
    context.note("with so few tokens, the profile is for the lossy codec only");
    return {identity_, trainer.rows()};
  }

  ProfileFile recalibrate(const TrainingInputs& inputs, Context& context) {
    const ProfileFile source = ProfileFile::read(*context.files().open(*source_, Access::kRead));
    if (source.profile().calibration.empty())
      fail(ErrorKind::kInvalidArgument, "{} has nothing for the lossy codec", *source_);
    TrainingRows rows(engine_.model(), nullptr, *output_, context);
    rows.keep_passages(most_passage_tokens());
    rows.add(inputs);
    std::vector<Passage>& passages = rows.passages();
    if (!inputs.texts.empty()) read_texts(inputs);
    for (const std::vector<Token>& tokens : texts_) passages.push_back({.tokens = tokens});
    ProbeTraining training(model(context), passages, journal_, *output_, context.runtime());
    const Bytes sample = model(context).state_after(
        std::ranges::max(passages, {}, [](const Passage& one) { return one.tokens.size(); }),
        kSinkRows);
    const auto has_basis = [&](const Section& section) {
      return !source.profile().bases_for(SectionKind::of(section)).empty();
    };
    if (std::ranges::none_of(import_file(MemorySource(sample)).layout.sections, has_basis))
      fail(ErrorKind::kModelMismatch, "{} is for caches of another shape than those of {}",
           *source_, identity_.describe());
    ProfileFile profile =
        copy_of(source, identity_,
                {PredictorRole::kExact, PredictorRole::kBasis, PredictorRole::kRefinement,
                 PredictorRole::kWideBasis, PredictorRole::kWideRefinement});
    training.calibrate(profile, engine_.model().state_shape());
    context.note(
        "at the quality high, " +
        describe(training.check(
            {.codec = Codec::kLossy, .profile = &profile, .max_kl = kQualities.front().kl})));
    return profile;
  }

  static ProfileFile copy_of(const ProfileFile& source, const ModelIdentity& identity,
                             std::initializer_list<PredictorRole> roles) {
    ProfileFile copy(identity, source.profile().rows);
    for (const PredictorRole role : roles) copy.add_all(source, role);
    return copy;
  }

  LlamaModel& model(Context& context) {
    ModelRunner& runner = engine_.runner();
    return model_ ? *model_
                  : model_.emplace(runner.conversation(), runner.context_tokens(),
                                   context.runtime(), algebra_);
  }

  // Gradients give the smaller sessions (docs/results.md), but only the linked engine has them.
  bool can_use_gradients() const {
    return !texts_.empty() && !engine_.uses_server() &&
           is_dense(engine_.model().header().value()) &&
           std::ranges::any_of(texts_, [](const std::vector<Token>& text) {
             return text.size() >= kLeastPassageTokens;
           });
  }

  void read_texts(const TrainingInputs& inputs) {
    ModelRunner& runner = engine_.runner();
    TrainingText text(runner.engine(), runner.context_tokens(kUsualPassageTokens));
    for (const auto& [path, content] : inputs.texts) text.add(path, content);
    texts_ = text.choose(most_tokens_.value_or(kUsualTextTokens));
    for (const std::vector<Token>& tokens : texts_) text_tokens_ += tokens.size();
  }

  void begin_prefill(Context& context) const {
    context.progress().begin("prefilling", text_tokens_, WorkUnit::kTokens);
  }

  // Stored rows do not crowd out those of the texts.
  size_t most_passage_tokens() const {
    return most_tokens_.value_or(kUsualTextTokens) + text_tokens_;
  }

  void prefill_texts(TrainingRows& rows, Context& context) {
    begin_prefill(context);
    for (const std::vector<Token>& tokens : texts_) {
      const Bytes state =
          model(context).state_after({.tokens = tokens}, static_cast<uint32_t>(tokens.size()));
      rows.add(MemorySource(state), model(context).rotation());
    }
  }

  std::optional<std::string> output_;
  std::optional<std::string> source_;
  bool force_ = false;
  std::optional<uint32_t> most_tokens_;
  std::optional<bool> wants_lossy_;
  EngineFlags engine_;

  bool is_lossy_ = false;
  ModelIdentity identity_;
  const LinearAlgebra* algebra_ = nullptr;
  std::optional<LlamaModel> model_;
  std::vector<std::vector<Token>> texts_;
  size_t text_tokens_ = 0;
  uint64_t ample_rows_ = 0;
  Journal journal_;
  bool has_gradients_ = false;
  double prefill_seconds_ = 0;
};

}  // namespace

std::unique_ptr<Command> make_train() { return std::make_unique<Train>(); }

}  // namespace kvtrie
