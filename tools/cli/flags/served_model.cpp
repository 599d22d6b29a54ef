#include "tools/cli/flags/served_model.h"

#include <algorithm>
#include <fstream>

#include "tools/cli/flags/server_flags.h"
#include "tools/formats/gguf/fingerprint.h"

namespace kvtrie {
namespace {

bool is_readable(const std::string& path) { return std::ifstream(path).is_open(); }

}  // namespace

void ServedModelFlags::load(Operands server_arguments, CodingFlags& coding, Context& context) {
  arguments_ = given_.arguments();
  read_server_flags(server_arguments);
  if (given_.is_given()) given_.load(context).require_gguf();
  coding.load(context, given_.spec());
}

ServedModelFlags ServedModelFlags::of_routed(Operands server_arguments) {
  ServedModelFlags model;
  model.read_server_flags(server_arguments);
  return model;
}

void ServedModelFlags::read_server_flags(Operands server_arguments) {
  std::vector<std::string> rope;
  for (size_t i = 0; i + 1 < server_arguments.size(); ++i) {
    const std::string flag = canonical_server_word(server_arguments[i]);
    if (flag.starts_with("--rope-") || flag.starts_with("--yarn-"))
      rope.insert(rope.end(), {flag, server_arguments[i + 1]});
  }
  const ServerFlags flags(server_arguments);
  other_settings_ = flags.other_settings();
  projector_path_ = flags.value({"-mm", "--mmproj"}, "LLAMA_ARG_MMPROJ");
  if (!flags.value({"-mmu", "--mmproj-url"}, "LLAMA_ARG_MMPROJ_URL"))
    repository_ = flags.repository();
  Options options;
  declare_rope(options, given_.settings().rope);
  options.parse(rope);
}

// If this is empty, the projector is told from others by what it computes.
std::string ServedModelFlags::projector(Context& context) const {
  if (!projector_path_) return repository_ ? "hf:" + *repository_ : "";
  if (!is_readable(*projector_path_)) return {};
  return to_hex(fingerprint_model(*projector_path_, context.runtime()).fingerprint);
}

std::string ServedModelFlags::file_for(const std::string& path, Counters& counters,
                                       Context& context) {
  const bool is_first = first_path_.value_or(path) == path;
  if (!first_path_) first_path_ = path;
  const std::optional<std::string>& given = given_.settings().path;
  if (!is_readable(path)) {
    if (given && is_first) return *given;
    fail(ErrorKind::kInvalidArgument,
         "the server's model, {}, cannot be read from here; give it as --model", path);
  }
  if (!given ||
      fingerprint_model(path, context.runtime()).fingerprint == given_.spec().identity().weights)
    return path;
  // A relative path may mean another file to the server.
  if (std::filesystem::path(path).is_relative())
    fail(ErrorKind::kModelMismatch,
         "the server runs {}, which is not {}; give the model that it runs", path, *given);
  counters.warn(fmt::format(
      "the server runs {}, which is not {}; only its own sessions are restored", path, *given));
  return path;
}

ServedModel ServedModelFlags::identify(const std::string& path,
                                       const std::vector<Adapter>& adapters,
                                       uint32_t context_tokens, Counters& counters,
                                       Context& context) {
  std::vector<Adapter> files = adapters;
  for (size_t i = 0; i < files.size(); ++i) {
    if (is_readable(files[i].path)) continue;
    if (given_.settings().adapters.size() != files.size()) {
      fail(ErrorKind::kInvalidArgument,
           "the server's adapter {} cannot be read from here; give each as --lora", files[i].path);
    }
    files[i].path = given_.settings().adapters[i].path;
  }
  ModelSettings settings = given_.settings();
  settings.path = file_for(path, counters, context);
  settings.adapters = std::move(files);
  settings.others = other_settings_;
  // The file that the server itself names made its slots, however unusual their shape. A relative
  // path may mean another file to the server.
  if (settings.path == path && std::filesystem::path(path).is_absolute()) settings.any_shape = true;
  const auto spec = std::make_shared<const ModelSpec>(std::move(settings), context.runtime());
  return {.spec = spec,
          .identity = spec->identity(),
          .window = spec->window(),
          .rope_factors = spec->long_rope().factors_for(context_tokens),
          .projector = projector(context),
          .check_fit = [spec](const LlamaState& state) {
            spec->check_fit(state, "the server's slot");
          }};
}

}  // namespace kvtrie
