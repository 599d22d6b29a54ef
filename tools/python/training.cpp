#include "tools/engine/module.h"
#include "tools/engine/training/gradient_training.h"
#include "tools/library/model_hints.h"
#include "tools/python/bindings.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

// A head's channels, the first that RoPE rotates, and the radians of each pair.
using RopeFields = std::tuple<uint32_t, uint32_t, std::vector<double>>;
using GradientFields = std::tuple<nb::bytes, uint32_t, uint32_t, Vector<const float>>;

constexpr size_t kBatchTokens = 256;

// A `Runner` of _training.py.
class PythonModel final : public TrainedModel {
 public:
  explicit PythonModel(nb::handle runner) : runner_(runner) {}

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
    call("append", tokens);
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
  Bytes file_;
};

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

void train_on_text(const fs::path& output, const Model& model, const std::vector<RopeFields>& ropes,
                   nb::handle runner, const std::vector<std::vector<Token>>& passages,
                   bool is_lossy, size_t threads) {
  Runtime runtime(threads);
  runtime.progress.listen({.on_advance = [](uint64_t) { check_signals(); }});
  const std::unique_ptr<File> file = local_file_system().create(output);
  ProfileTrainer trainer(hints_for(model, ropes), load_regression(), runtime);
  PythonModel trained(runner);
  std::optional<GradientTraining> lossy;
  if (is_lossy) {
    lossy.emplace(trained, trainer, load_linear_algebra(runtime.pool.threads()), passages, output,
                  runtime);
  }
  prefill_passages(trained, passages, trainer, lossy ? &*lossy : nullptr);
  ProfileFile profile = trainer.fit(Inside::of(model).identity());
  if (lossy && !lossy->finish(profile))
    fail(ErrorKind::kUnsupported,
         "the lossy codec cannot be trained for this model's rows; give lossy=False");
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
