#include "tools/api/states.h"

namespace kvtrie {
namespace {

// A program that never takes its warnings keeps only the first ones.
constexpr size_t kMostWarnings = 100;

void listen(Runtime& runtime, std::function<void()> on_progress) {
  if (on_progress)
    runtime.progress.listen({.on_advance = [hear = std::move(on_progress)](uint64_t) { hear(); }});
}

}  // namespace

Entry entry_of(const SessionInfo& info) {
  return {.name = info.name,
          .format = info.format,
          .codec = std::string(traits(info.codec).name),
          .tokens = info.tokens,
          .source_bytes = info.source_bytes,
          .model_name = info.identity.name,
          .model_fingerprint = info.identity.is_known() ? to_hex(info.identity.weights) : "",
          .labels = info.labels};
}

Model Model::of(const std::filesystem::path& path) {
  Runtime runtime(0);
  Model model;
  model.state_ =
      std::make_shared<State>(State{ModelSpec({.path = std::filesystem::absolute(path)}, runtime)});
  return model;
}

Model Model::with_id(std::string_view id, std::string name) {
  Model model;
  model.state_ = std::make_shared<State>(State{ModelSpec::with_id(id, std::move(name))});
  return model;
}

std::string Model::fingerprint() const { return to_hex(state_->spec.identity().weights); }
std::string Model::name() const { return state_->spec.identity().name; }

Store::State::State(const std::filesystem::path& path, StoreOptions options)
    : runtime(options.threads), repository(path, runtime, repository_options()) {
  listen(runtime, std::move(options.on_progress));
}

Store::State::State(std::unique_ptr<File> remote, StoreOptions options)
    : runtime(options.threads), repository(std::move(remote), runtime, repository_options()) {
  listen(runtime, std::move(options.on_progress));
}

RepositoryOptions Store::State::repository_options() {
  return {.notices = Notices([this](Severity severity, std::string_view text, Remedy remedy) {
            if (severity == Severity::kWarning && warnings.size() < kMostWarnings)
              warnings.push_back(explain(text, remedy, wording));
          })};
}

const ModelSpec& Store::State::use(const std::optional<Model>& model) {
  static const ModelSpec none;
  const ModelSpec& spec = model ? Inside::of(*model) : none;
  spec.offer_to(runtime);
  return spec;
}

StoredSession Store::State::session(const std::string& name, const std::optional<Model>& model) {
  if (!repository.exists()) {
    fail(ErrorKind::kInvalidArgument, "{} does not exist, so it has no session named '{}'",
         repository.path().string(), name);
  }
  return repository.session(name, use(model));
}

void Store::State::note_restored(const std::string& name) {
  if (last_found != name) return;
  last_found.clear();
  repository.note_use(name);
  repository.commit_uses();
}

}  // namespace kvtrie
