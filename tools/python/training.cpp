#include "tools/engine/fidelity.h"
#include "tools/engine/module.h"
#include "tools/engine/training/gradient_training.h"
#include "tools/engine/training/probe_training.h"
#include "tools/engine/training/probed_model.h"
#include "tools/formats/cache_format.h"
#include "tools/library/model_hints.h"
#include "tools/python/bindings.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

// A head's channels, the first that RoPE rotates, and the radians of each pair.
using RopeFields = std::tuple<uint32_t, uint32_t, std::vector<double>>;
using GradientFields = std::tuple<nb::bytes, uint32_t, uint32_t, Vector<const float>>;

constexpr size_t kBatchTokens = 256;

// This is a `Runner` of _training.py.
class PythonModel final : public ProbedModel {
 public:
  PythonModel(nb::handle runner, uint32_t context_tokens, ProgressToken& progress)
      : runner_(runner), context_tokens_(context_tokens), progress_(progress) {}

  void start(size_t /*room*/) override {
    const nb::gil_scoped_acquire acquire;
    runner_.attr("start")();
  }
  void load(ByteView file, size_t /*room*/) override {
    const nb::gil_scoped_acquire acquire;
    runner_.attr("restore")(nb::bytes(file.data(), file.size()));
  }
  void append(std::span<const Token> tokens) override {
    const nb::gil_scoped_acquire acquire;
    for (size_t first = 0; first < tokens.size(); first += kBatchTokens) {
      const size_t count = std::min(kBatchTokens, tokens.size() - first);
      call("append", tokens.subspan(first, count));
      progress_.advance(count, WorkUnit::kTokens);
    }
  }
  Predictions predict(std::span<const Token> tokens) override {
    const nb::gil_scoped_acquire acquire;
    return {floats(nb::cast<Vector<const float>>(call("predict", tokens))), tokens};
  }
  std::vector<PlaneGradient> probe(std::span<const Token> tokens, float temperature) override {
    const nb::gil_scoped_acquire acquire;
    std::vector<PlaneGradient> gradients;
    for (const auto& [row, width, head, values] :
         nb::cast<std::vector<GradientFields>>(call("probe", tokens, temperature)))
      gradients.push_back(
          {.last_row = copy(row), .width = width, .head = head, .values = floats(values)});
    return gradients;
  }
  ByteView save() override {
    const nb::gil_scoped_acquire acquire;
    return file_ = copy(nb::cast<nb::bytes>(runner_.attr("save")()));
  }
  size_t batch_tokens() const override { return kBatchTokens; }
  bool has_digit(Token token) const override {
    const nb::gil_scoped_acquire acquire;
    return nb::cast<bool>(runner_.attr("has_digit")(token));
  }

  Bytes state_after(const Passage& passage, uint32_t count) override {
    start(count);
    append(std::span(passage.tokens).first(count));
    save();
    return std::move(file_);
  }
  uint32_t context_tokens() const override { return context_tokens_; }
  uint32_t least_context_tokens() const override { return 0; }

  bool has_gradients() const {
    const nb::gil_scoped_acquire acquire;
    return nb::cast<bool>(runner_.attr("has_gradients")());
  }
  // Returns the shape of one head's recurrent state, if the cache has such matrices.
  std::optional<MatrixShape> state_shape() const {
    const nb::gil_scoped_acquire acquire;
    const auto [rows, columns] =
        nb::cast<std::pair<uint32_t, uint32_t>>(runner_.attr("state_shape")());
    const MatrixShape shape{.rows = rows, .columns = columns};
    return shape.is_valid() ? std::optional(shape) : std::nullopt;
  }

 private:
  static Bytes copy(const nb::bytes& bytes) {
    return {bytes.c_str(), bytes.c_str() + bytes.size()};
  }
  static std::vector<float> floats(const Vector<const float>& array) {
    return {array.data(), array.data() + array.size()};
  }

  template <class... More>
  nb::object call(const char* method, std::span<const Token> tokens, More... more) {
    return runner_.attr(method)(std::vector(tokens.begin(), tokens.end()), more...);
  }

  nb::handle runner_;
  uint32_t context_tokens_;
  ProgressToken& progress_;
  Bytes file_;
};

// Returns a listener that tells the runner's `progress`, and lets Ctrl-C through.
ProgressToken::Listener listener_for(nb::handle runner) {
  return {.on_stage =
              [runner](std::string_view stage, uint64_t total, WorkUnit /*unit*/) {
                const nb::gil_scoped_acquire acquire;
                runner.attr("progress").attr("begin")(std::string(stage), total);
              },
          .on_advance =
              [runner](uint64_t amount) {
                check_signals();
                if (amount == 0) return;
                const nb::gil_scoped_acquire acquire;
                runner.attr("progress").attr("advance")(amount);
              }};
}

ModelHints hints_for(const std::optional<Model>& model, const std::vector<RopeFields>& ropes) {
  ModelHints hints = model ? Inside::of(*model).hints() : ModelHints();
  for (const auto& [head, first, radians] : ropes)
    hints.ropes.push_back({.head = head, .first = first, .radians = radians});
  return hints;
}

void write_profile(const ProfileFile& profile, File& file) {
  profile.write(file);
  file.sync();
  file.publish(true);
}

void train_on_sessions(Store& store, const fs::path& output, const std::vector<std::string>& names,
                       const std::optional<Model>& model, const std::vector<RopeFields>& ropes) {
  auto& state = Inside::of(store);
  state.call([&] {
    const std::unique_ptr<File> file = local_file_system().create(output);
    ModelHints hints = hints_for(model, ropes);
    std::vector<StoredSession> sessions;
    ModelIdentity identity = model ? Inside::of(*model).identity() : ModelIdentity();
    for (const std::string& name : names) {
      const Session& session = sessions.emplace_back(state.session(name, model)).session;
      if (!identity.is_known()) identity = session.info.identity;
      if (hints.kv_heads == 0 && !session.layout.sections.empty())
        hints.kv_heads = std::max(session.info.identity.kv_heads,
                                  session.layout.sections.back().planes.front().heads);
    }
    ProfileTrainer trainer(hints, load_regression(), state.runtime);
    for (const auto& [archive, session] : sessions)
      trainer.add(*archive, session, session.info.identity.rotation);
    write_profile(trainer.fit(identity), *file);
  });
}

// Throws unless so many tokens suffice. That depends on the width of the rows, which `sample`, a
// cache of a few tokens, shows.
void check_token_count(const Source& sample, size_t tokens, const ModelHints& hints,
                       Runtime& runtime) {
  const CacheLayout layout = import_file(sample).layout;
  ProfileTrainer trainer(hints, load_regression(), runtime);
  trainer.add(sample, layout, Rotation::kOff);
  const size_t ample = trainer.ample_rows();
  size_t least = SIZE_MAX;
  for (const Section& section : layout.sections) {
    if (const SectionTrainer* const found = trainer.find(SectionKind::of(section)))
      least = std::min(least, found->least_rows());
  }
  if (least != SIZE_MAX && tokens < least) {
    fail(ErrorKind::kInvalidArgument,
         "the texts and max_tokens give only {} tokens to train on; this model needs at least {}, "
         "and does best with {} or more",
         tokens, least, ample);
  }
}

// Runs the texts through the model, and returns them with their rows, which lie in a file with no
// name beside `output`. The rows also go to the trainer, unless that is null.
std::vector<Passage> store_passages(PythonModel& model, Passages texts, ProfileTrainer* trainer,
                                    const fs::path& output, Runtime& runtime) {
  const std::shared_ptr<ArchiveWriter> scratch = ArchiveWriter::draft(output);
  std::vector<Passage> passages;
  for (const std::vector<Token>& tokens : texts) {
    Passage passage{
        .tokens = tokens, .archive = scratch, .end = static_cast<uint32_t>(tokens.size())};
    const Bytes state = model.state_after(passage, passage.end);
    const MemorySource file(state);
    if (trainer != nullptr) trainer->add(file, import_file(file).layout, model.rotation());
    passage.session =
        pack_scratch(*scratch, runtime, file, std::to_string(passages.size()), model.rotation());
    passage.session.info.identity.rotation = model.rotation();
    passages.push_back(std::move(passage));
  }
  return passages;
}

// The runner must hold a cache of a few tokens.
void train_on_text(const fs::path& output, const Model& model, const std::vector<RopeFields>& ropes,
                   nb::handle runner, const std::vector<std::vector<Token>>& texts, bool is_lossy,
                   size_t threads) {
  Runtime runtime(threads);
  runtime.progress.listen(listener_for(runner));
  const std::unique_ptr<File> file = local_file_system().create(output);
  size_t tokens = 0;
  size_t longest = 0;
  for (const std::vector<Token>& text : texts) {
    tokens += text.size();
    longest = std::max(longest, text.size());
  }
  PythonModel trained(runner, static_cast<uint32_t>(longest), runtime.progress);
  const ModelHints hints = hints_for(model, ropes);
  check_token_count(MemorySource(trained.save()), tokens, hints, runtime);

  ProfileTrainer trainer(hints, load_regression(), runtime);
  const auto algebra = [&]() -> const LinearAlgebra& {
    return load_linear_algebra(runtime.pool.threads());
  };
  std::optional<GradientTraining> gradients;
  if (is_lossy && trained.has_gradients())
    gradients.emplace(trained, trainer, algebra(), texts, output, runtime);
  std::vector<Passage> passages;
  runtime.progress.begin("prefilling", tokens, WorkUnit::kTokens);
  if (is_lossy && !gradients) {
    passages = store_passages(trained, texts, &trainer, output, runtime);
  } else {
    prefill_passages(trained, texts, trainer, gradients ? &*gradients : nullptr);
  }
  runtime.progress.begin("fitting", trainer.work(), WorkUnit::kPlanes);
  ProfileFile profile = trainer.fit(Inside::of(model).identity());
  if (!is_lossy || (gradients && gradients->finish(profile))) return write_profile(profile, *file);

  if (gradients) {
    runtime.progress.begin("prefilling", tokens, WorkUnit::kTokens);
    passages = store_passages(trained, texts, nullptr, output, runtime);
  }
  try {
    Journal journal;
    ProbeTraining probes(trained, passages, journal, output, runtime);
    probes.fit(trainer, algebra(), profile);
    probes.calibrate(profile, trained.state_shape());
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kUnsupported) throw;
    fail(ErrorKind::kUnsupported, "the lossy codec cannot be trained: {}; give lossy=False",
         error.what());
  }
  write_profile(profile, *file);
}

}  // namespace

void bind_training(nb::module_& module) {
  module.attr("least_lossy_tokens") = kLeastPassageTokens;
  module.def("train_on_sessions", train_on_sessions, nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none(), nb::arg(), Unlocked());
  module.def("train_on_text", train_on_text, Unlocked());
  module.def("ropes_of", [](const Model& model) {
    const std::optional<GgufModel>& settings = Inside::of(model).header();
    std::vector<RopeFields> ropes;
    for (const RotaryEmbedding& rope : hints_for(model, {}).ropes)
      ropes.emplace_back(rope.head, rope.first, rope.radians);
    return nb::make_tuple(settings ? settings->architecture : "", settings && settings->is_folder,
                          settings ? settings->rope_scaling : "", ropes);
  });
}

}  // namespace kvtrie
