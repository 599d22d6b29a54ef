#include "tools/cli/flags/server_choice.h"

#include <algorithm>
#include <fstream>
#include <ranges>

#include "tools/cli/command.h"
#include "tools/cli/flags/server_flags.h"
#include "tools/engine/server/command_servers.h"
#include "tools/engine/server/server_process.h"
#include "tools/formats/gguf/fingerprint.h"

namespace kvtrie {
namespace {

// These flags of the server's are kvtrie's too, as are those of RoPE. Each takes a value.
constexpr auto kSharedFlags = std::to_array<std::string_view>(
    {"-m", "--model", "-c", "--ctx-size", "-b", "--batch-size", "-ub", "--ubatch-size", "-ctk",
     "--cache-type-k", "-ctv", "--cache-type-v", "-fa", "--flash-attn", "--lora", "--lora-scaled"});
// kvtrie chooses these itself. They are passed over, so that a user's usual flags can be given as
// they are.
constexpr auto kChosenFlags = std::to_array<std::string_view>(
    {"--host", "--port", "-np", "--parallel", "--slot-save-path", "--sleep-idle-seconds"});
// The server starts with this context, which most commands then need not change.
constexpr uint32_t kFirstContextTokens = 8192;

HttpHeaders credentials_of(const ServerFlags& flags) {
  std::string key = flags.value({"--api-key"}, "LLAMA_API_KEY").value_or("");
  if (const std::optional<std::string> path = flags.value({"--api-key-file"}); path && key.empty())
    std::ifstream(*path) >> key;
  if (key.empty()) return {};
  return {{"Authorization", "Bearer " + key.substr(0, key.find(','))}};
}

std::vector<std::string> flags_for(const ContextOptions& context, const EngineOptions& engine) {
  const auto name_of = [](int32_t type) {
    return std::string(traits(element_type_of_ggml(type).value()).name);
  };
  std::vector<std::string> words{"-c",   std::to_string(context.tokens),
                                 "-ctk", name_of(context.key_type),
                                 "-ctv", name_of(context.value_type),
                                 "-b",   std::to_string(engine.batch_tokens),
                                 "-ub",  std::to_string(engine.micro_batch_tokens)};
  if (context.flash_attention)
    words.insert(words.end(), {"-fa", *context.flash_attention ? "on" : "off"});
  if (engine.gpu_layers) words.insert(words.end(), {"-ngl", std::to_string(*engine.gpu_layers)});
  // The server chooses better than the number of cores would, unless the user has asked for fewer.
  if (std::cmp_less(engine.threads, default_threads()))
    words.insert(words.end(), {"-t", std::to_string(engine.threads)});
  if (engine.full_window) words.emplace_back("--swa-full");
  return words;
}

// A command that can do without running the model goes on if that is unsupported.
std::string find_program_or_refuse(const std::optional<std::string>& given) try {
  return find_server(given);
} catch (const Error&) {
  if (given) throw;
  fail(ErrorKind::kUnsupported, Remedy::kGiveServer,
       "this kvtrie links no llama.cpp, and there is no llama-server to run the model in");
}

}  // namespace

void ServerChoice::declare(Options& options) {
  options.text("server", "PATH", program_,
               "run the model in this llama-server, whose own flags go after --");
  options.text(
      "upstream", "URL", upstream_,
      "or in the last slot of one that runs, with the key in $LLAMA_API_KEY if it has one");
  options.text("slot-dir", "DIR", slot_folder_, "that server's --slot-save-path");
  options.rest([this] { return is_given(); }, arguments_);
}

std::vector<std::string> ServerChoice::take_own_flags() {
  require(!upstream_ || slot_folder_, "--upstream needs --slot-dir, the server's --slot-save-path");
  require(!upstream_ || (arguments_.empty() && !program_),
          "with --upstream no server is started; leave out --server and the arguments after --");
  require(!slot_folder_ || is_used(), "--slot-dir is for --server or --upstream");
  std::vector<std::string> own;
  std::vector<std::string> others;
  for (size_t i = 0; i < arguments_.size(); ++i) {
    const std::string flag = canonical_server_word(arguments_[i]);
    const bool is_shared = std::ranges::count(kSharedFlags, flag) != 0 ||
                           flag.starts_with("--rope-") || flag.starts_with("--yarn-");
    if (i + 1 == arguments_.size() || (!is_shared && std::ranges::count(kChosenFlags, flag) == 0)) {
      others.push_back(arguments_[i]);
      continue;
    }
    const std::string& value = arguments_[++i];
    // A context of 0 is the model's own, and adapters may come as a list.
    if (!is_shared || (value == "0" && (flag == "-c" || flag == "--ctx-size"))) continue;
    for (const auto part : std::views::split(value, flag.starts_with("--lora") ? ',' : '\0'))
      own.insert(own.end(), {flag, std::string(part.begin(), part.end())});
  }
  arguments_ = std::move(others);
  return own;
}

void ServerChoice::complete(ModelSettings& settings, Context& context) const {
  settings.others = ServerFlags(arguments_).other_settings();
  if (!upstream_) return;
  const LlamaClient client(HttpAddress::parse(*upstream_), credentials_of(ServerFlags(arguments_)));
  const ServerProps props = client.props();
  if (props.slots == 0)
    fail(ErrorKind::kUnsupported, "{} routes to several models; give the address of one",
         *upstream_);
  const std::vector<Adapter> adapters = client.adapters();
  if (settings.adapters.size() != adapters.size()) settings.adapters = adapters;
  for (size_t i = 0; i < adapters.size(); ++i) settings.adapters[i].scale = adapters[i].scale;
  if (!std::ifstream(props.model_path).is_open()) {
    if (settings.path) return;
    fail(ErrorKind::kInvalidArgument,
         "the server's model, {}, cannot be read from here; give it as --model", props.model_path);
  }
  const auto fingerprint_of = [&](const std::string& path) {
    return fingerprint_model(path, context.runtime()).fingerprint;
  };
  if (settings.path && fingerprint_of(*settings.path) != fingerprint_of(props.model_path)) {
    fail(ErrorKind::kModelMismatch,
         "the server runs {}, which is not {}; give the model that it runs", props.model_path,
         *settings.path);
  }
  if (!settings.path) settings.path = props.model_path;
}

std::shared_ptr<ServerAccess> ServerChoice::open(const ModelFlags& model,
                                                 const RunnerOptions& options,
                                                 Context& context) const {
  const ServerFlags flags(arguments_);
  const Abandoned is_abandoned = [&context] { return context.is_interrupted(); };
  if (upstream_) {
    return use_running_server(LlamaClient(HttpAddress::parse(*upstream_), credentials_of(flags)),
                              slot_folder_.value(), is_abandoned);
  }
  std::vector<std::string> start{find_program_or_refuse(program_),
                                 "--model",
                                 std::filesystem::absolute(options.engine.model).string(),
                                 "--host",
                                 kLoopback,
                                 "-np",
                                 "1"};
  std::ranges::copy(model.arguments(), std::back_inserter(start));
  const auto command = [start, engine = options.engine, rest = arguments_](
                           const ContextOptions& wanted, int port,
                           const std::filesystem::path& folder) {
    std::vector<std::string> words = start;
    words.insert(words.end(),
                 {"--port", std::to_string(port), "--slot-save-path", folder.string()});
    std::ranges::copy(flags_for(wanted, engine), std::back_inserter(words));
    words.insert(words.end(), rest.begin(), rest.end());
    return words;
  };
  const CacheOptions& cache = options.cache;
  const bool rotates = !environment_disables_rotation();
  const auto trained = static_cast<uint32_t>(
      std::clamp<uint64_t>(model.spec().header().value().number("context_length"), 1, kMaxRows));
  return start_server(
      {.command = command,
       .first_context = {.tokens = padded_context(std::min(options.context_tokens.value_or(trained),
                                                           kFirstContextTokens)),
                         .key_type = ggml_type_of(cache.key_type.value_or(ElementType::kF16)),
                         .value_type = ggml_type_of(cache.value_type.value_or(ElementType::kF16)),
                         .flash_attention = cache.flash_attention,
                         .rotation = cache.rotation == Rotation::kUnknown
                                         ? rotates
                                         : cache.rotation == Rotation::kOn},
       .may_stand_in =
           [rule = cache.long_rope](uint32_t size, uint32_t larger) {
             return rule.factors_for(size) == rule.factors_for(larger);
           },
       .route_prefix = flags.api_prefix(),
       .credentials = credentials_of(flags),
       .slot_folder = slot_folder_,
       .shows_log = options.engine.verbose},
      is_abandoned);
}

}  // namespace kvtrie
