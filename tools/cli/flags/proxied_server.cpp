#include "tools/cli/flags/proxied_server.h"

#include <cmath>

#include "format/os/this_process.h"
#include "tools/cli/command.h"
#include "tools/serve/llama/server_guards.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

constexpr double kUsualSaveIdleSeconds = 10;
// A launcher may kill its server at any time, and what has not been saved is then lost.
constexpr double kStandInSaveIdleSeconds = 1;
// Slots are saved within this part of the time after which the server sleeps.
constexpr double kSavedWithinSleep = 0.3;

}  // namespace

void ProxiedServer::declare(Options& options) {
  options.text("upstream", "URL", upstream_, "the address of a running llama-server");
  options.text("slot-dir", "DIR", slot_folder_,
               "its --slot-save-path (default, if kvtrie starts it: ARCHIVE.slots, with the "
               "files in memory where they fit)");
  options.text("server", "PATH", program_,
               "the llama-server to start for --model (default: the one on the PATH)");
  options.text("host", "ADDRESS", host_, "where to listen (default: 127.0.0.1)");
  options.number("port", port_, 0, int{UINT16_MAX},
                 "the port to listen on, or 0 for a free one (default: 8080)");
  options.flag("stand-in", stands_in_,
               "for a launcher: pass the server's log through, answer while it loads, and end when "
               "it does");
  options.number("save-idle", save_idle_s_, 0.0, 1e9,
                 "save a slot after so many seconds without a request (default: 10, or 1 with "
                 "--stand-in)");
  options.flag("allow-unauthenticated-tools", allows_tools_,
               "let the network reach the tools of a server that has no API key");
  model_.declare(options);
}

void ProxiedServer::read(Operands words, bool isolates_keys) {
  is_wrapped_ =
      !words.empty() && !words[0].starts_with('-') && !upstream_ && !model_.given().is_given();
  arguments_.assign(words.begin(), words.end());
  if (is_wrapped_) unwrap(words);
  check_usage();
  if (!isolates_keys || upstream_) return;
  // The server would give one client what it has kept in memory of another's.
  require(ServerFlags(arguments_)
                  .value({"-cram", "--cache-ram"}, "LLAMA_ARG_CACHE_RAM")
                  .value_or("0") == "0",
          "--isolate keys needs the server to have --cache-ram 0");
  set_environment("LLAMA_ARG_CACHE_RAM", "0");
}

// Clients look for the server where its command says, so the proxy listens there.
void ProxiedServer::unwrap(Operands words) {
  require(!program_, "the command after -- names its program; leave out --server");
  require(
      !find_other_program(words[0]).empty(),
      fmt::format("there is no program {}; put it on the PATH, or give its path; serve takes one "
                  "archive, and then after -- a whole llama-server command",
                  words[0]));
  program_ = words[0];
  const ServerFlags flags(words.subspan(1));
  if (const std::optional<std::string> obstacle = flags.obstacle()) require(false, *obstacle);
  if (const auto host = flags.value({"--host"}, host_ ? nullptr : "LLAMA_ARG_HOST")) host_ = host;
  if (const auto port = flags.value({"--port"}, port_ ? nullptr : "LLAMA_ARG_PORT"))
    port_ = static_cast<int>(Options::parse_number("port", *port, 0, UINT16_MAX, true));
  arguments_ = flags.without({"--host", "--port"});
}

void ProxiedServer::check_usage() const {
  const ServerFlags flags(arguments_);
  require(upstream_ || is_wrapped_ || model_.given().is_given(),
          "serve needs a llama-server command after --, or --model GGUF to start one, or "
          "--upstream URL and --slot-dir DIR for one that runs");
  require(!upstream_ || slot_folder_, "--upstream needs --slot-dir, the server's --slot-save-path");
  require(!upstream_ || (arguments_.empty() && !program_ && !stands_in_),
          "with --upstream no server is started; leave out --server, --stand-in and the arguments "
          "after the archive");
  require(is_wrapped_ || arguments_.empty() || arguments_[0].starts_with('-'),
          "serve takes one archive; the server's flags go after --, and a whole command there "
          "needs no --model before it");
  for (const char* flag : {"-m", "--model", "--host"})
    require(is_wrapped_ || !flags.value({flag}),
            fmt::format("give {} to kvtrie, before --, and not to the server", flag));
  require(upstream_ || is_loopback(host()) || allows_tools_ || !flags.has_unguarded_tools(),
          "the server's tools or MCP would be open to the network with no key; give it --api-key, "
          "listen on 127.0.0.1, or on a trusted network give --allow-unauthenticated-tools");
}

void ProxiedServer::describe(ServiceOptions& options, int own_port, Counters& counters,
                             Context& context) {
  options.host = host();
  options.allows_unauthenticated_tools =
      allows_tools_ || (!upstream_ && ServerFlags(arguments_).allows_unauthenticated_tools());
  StationOptions& stations = options.stations;
  stations.upstream = address(own_port);
  stations.is_upstream = upstream_.has_value();
  stations.training.has_other_models = stands_in_;
  stations.settings_of = [this, &counters, &context](const std::vector<std::string>* routed) {
    return settings_of(routed, counters, context);
  };
  choose_slot_folder(options);
  if (!upstream_) options.launch = command(options, context);
}

HttpAddress ProxiedServer::address(int own_port) const {
  const ServerFlags flags(arguments_);
  const std::optional<std::string> port = flags.value({"--port"});
  HttpAddress address = HttpAddress::parse(upstream_.value_or(
      fmt::format("{}:{}{}", kLoopback, port ? *port : std::to_string(free_server_port()),
                  flags.api_prefix())));
  const bool is_here =
      address.host == host() || address.host == "localhost" || address.host == kLoopback;
  if (is_here && address.port == own_port)
    fail(ErrorKind::kInvalidArgument,
         "kvtrie and the server cannot both have port {}; give another --port", own_port);
  return address;
}

void ProxiedServer::choose_slot_folder(ServiceOptions& options) const {
  std::optional<std::string> named = ServerFlags(arguments_).value({"--slot-save-path"});
  if (!named) named = slot_folder_;
  const fs::path folder = named.value_or(options.stations.store.path.string() + ".slots");
  std::error_code ignored;
  options.slot_folder = fs::absolute(folder);
  options.prefers_memory = !named;
  options.owns_slot_folder = !upstream_ && (!named || !fs::exists(folder, ignored));
  if (!options.owns_slot_folder && !fs::is_directory(folder, ignored))
    fail(ErrorKind::kIo, "{} is no folder; give the server's --slot-save-path as --slot-dir",
         folder.string());
}

ServerCommand ProxiedServer::command(const ServiceOptions& options, Context& context) const {
  const ServerFlags flags(arguments_);
  std::vector<std::string> words{find_server(program_)};
  if (!program_ && is_bundled_server(words[0])) {
    context.note(
        "there is no llama-server on the PATH, so the bundled one runs, which uses no GPU and is "
        "slow; --server names another");
  }
  if (!is_wrapped_)
    words.insert(words.end(),
                 {"--model", fs::absolute(model_.given().settings().path.value_or("")).string()});
  words.insert(words.end(), model_.arguments().begin(), model_.arguments().end());
  // A wrapped command may begin with another program, such as nice, so the additions come last.
  words.insert(words.end(), arguments_.begin(), arguments_.end());
  words.insert(words.end(), {"--host", kLoopback});
  if (!flags.value({"--port"}))
    words.insert(words.end(), {"--port", std::to_string(options.stations.upstream.port)});
  if (!flags.value({"--slot-save-path"}))
    words.insert(words.end(), {"--slot-save-path", options.slot_folder.string()});
  return {.command = std::move(words),
          .may_download = is_wrapped_ && flags.may_download(),
          .stands_in = stands_in_};
}

ServerSettings ProxiedServer::settings_of(const std::vector<std::string>* routed,
                                          Counters& counters, Context& context) {
  const std::vector<std::string> arguments = routed != nullptr ? *routed : arguments_;
  const bool knows_flags = routed != nullptr || !upstream_;
  const ServerFlags flags(arguments);
  const std::chrono::duration<double> save_idle(
      std::min(save_idle_s_.value_or(stands_in_ ? kStandInSaveIdleSeconds : kUsualSaveIdleSeconds),
               kSavedWithinSleep * flags.sleep_seconds().value_or(HUGE_VAL)));
  const auto identify = [this, arguments, is_routed = routed != nullptr, &counters, &context](
                            const std::string& path, const std::vector<Adapter>& adapters,
                            uint32_t context_tokens) {
    const std::scoped_lock lock(identifying_);
    // A server that this process has started has the same working folder.
    const std::string file = upstream_ ? path : fs::absolute(path).string();
    return is_routed ? ServedModelFlags::of_routed(arguments).identify(
                           file, adapters, context_tokens, counters, context)
                     : model_.identify(file, adapters, context_tokens, counters, context);
  };
  return {.identify = identify,
          .shared_cells =
              [arguments, knows_flags](uint32_t slots) {
                return knows_flags ? ServerFlags(arguments).shared_cells(slots) : 0;
              },
          .min_chunk = knows_flags ? std::optional(flags.min_chunk()) : std::nullopt,
          .save_idle = std::chrono::duration_cast<Clock::duration>(save_idle)};
}

}  // namespace kvtrie
