#include <cmath>
#include <thread>

#include "format/os/resources.h"
#include "tools/cli/flags/served_model.h"
#include "tools/cli/flags/server_flags.h"
#include "tools/cli/flags/store_flags.h"
#include "tools/cli/remedies.h"
#include "tools/cli/terminal/json.h"
#include "tools/cli/terminal/text.h"
#include "tools/serve/llama/server_guards.h"
#include "tools/serve/proxy.h"
#include "tools/serve/supervisor.h"
#include "tools/serve/training/trainer.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::milliseconds kTick{50};
// Slots are saved within this part of the time after which the server sleeps.
constexpr double kSavedWithinSleep = 0.3;

// Below this, the size limit hardly covers an empty archive and the room that is kept free.
constexpr uint64_t kLeastUsefulBytes = 64 << 10;

class Serve final : public Command {
 public:
  Usage usage() const override {
    return {
        "ARCHIVE (--model GGUF [-- SERVER_ARGS...] | --upstream URL --slot-dir DIR)", 1, SIZE_MAX,
        "A proxy for llama-server: clients change only the port. It restores each prompt's longest "
        "stored\n"
        "prefix, and saves a slot when it is idle, before it is taken over, and on Ctrl-C or "
        "SIGTERM.\n"
        "The first form starts the server, and starts it again if it ends. The second stands in "
        "front of\n"
        "one that runs with --slot-save-path DIR. /metrics has counters for Prometheus.",
        "kvtrie serve chats.kvt --model model.gguf --port 8080 -- -c 32768"};
  }

  void declare(Options& options) override {
    options.text("upstream", "URL", upstream_, "the address of a running llama-server");
    options.text("slot-dir", "DIR", slot_folder_,
                 "its --slot-save-path (default, if kvtrie starts it: ARCHIVE.slots, with the "
                 "files in memory where they fit)");
    options.text("server", "PATH", program_,
                 "the llama-server to start (default: the one on the PATH)");
    options.text("host", "ADDRESS", host_, "where to listen (default: 127.0.0.1)");
    options.number("port", port_, 0, int{UINT16_MAX},
                   "the port to listen on, or 0 for a free one (default: 8080)");
    options.number("save-idle", save_idle_s_, 0.0, 1e9,
                   "save a slot after so many seconds without a request (default: 10)");
    options.value(
        "max-size", "SIZE",
        [this](const std::string& word) { store_.max_bytes = parse_size(word, "--max-size"); },
        "evict the sessions that serve made, so that the archive, slot files and compaction never "
        "take more disk");
    options.choice(
        "when-full", {"evict", "lossy"}, [this](size_t i) { store_.is_lossy_when_full = i == 1; },
        "with lossy, recent sessions stay exact, and older ones become lossy before any is evicted "
        "(default: evict)");
    options.number("train-after", asked_tokens_, size_t{kLeastPassageTokens}, kMostTrainingTokens,
                   "with no profile, train the lossy codec once so many tokens are stored "
                   "(default: up to 16384, by the model's size)");
    options.flag("allow-unauthenticated-tools", allows_tools_,
                 "let the network reach the tools of a server that has no API key");
    declare_trust(options, store_.trust,
                  "which sessions may be restored; the default, imported, leaves out lossy ones "
                  "unless the codec is "
                  "lossy, and context-shifted ones");
    declare_labels(options, store_.labels);
    coding_.declare(options);
    model_.declare(options);
  }

  void run(Operands operands, Context& context) override {
    const Operands arguments = operands.subspan(1);
    const ServerFlags flags(arguments);
    store_.path = operands[0];
    check_usage(arguments);
    if (store_.is_lossy_when_full) coding_.choose_lossy();
    economise_on_threads();
    HttpServer listener(host(), port_);
    const HttpAddress upstream = upstream_address(flags, listener.port());
    model_.load(arguments, coding_, context);
    store_.coding = coding_.spec();
    store_.threads = context.runtime().pool.threads();
    check_archive(context);
    std::optional<PrivateFolder> own_folder;
    const fs::path folder = slot_folder(flags, own_folder);

    std::mutex log;
    Counters counters(
        [&](std::string_view line) {
          const std::scoped_lock lock(log);
          context.note(line);
        },
        [&](std::string_view line) {
          const std::scoped_lock lock(log);
          context.warn(line);
        },
        command_line_remedy);
    const auto identify = [&](const std::string& path, const std::vector<Adapter>& adapters,
                              uint32_t context_tokens) {
      return model_.identify(path, adapters, context_tokens, counters, context);
    };
    const auto shared_cells = [&](uint32_t slots) {
      return upstream_ ? 0 : flags.shared_cells(slots);
    };
    DiskBudget budget(store_.max_bytes);
    SlotFolder slots(folder, !slot_folder_ && !flags.value({"--slot-save-path"}), store_.path,
                     budget);
    SessionFinder finder(store_, counters);
    Archivist archivist(store_, budget, slots, counters);
    const SlotStore store{
        .folder = slots, .finder = finder, .archivist = archivist, .counters = counters};
    LlamaBackend backend({.upstream = upstream,
                          .identify = identify,
                          .shared_cells = shared_cells,
                          .min_chunk = upstream_ ? std::nullopt : std::optional(flags.min_chunk())},
                         store);
    const Abandoned is_stopping = [&] {
      const std::atomic<bool>* const interrupted = context.environment().interrupted;
      return interrupted != nullptr && *interrupted;
    };
    std::optional<Supervisor> supervisor;
    if (!upstream_)
      supervisor.emplace(command(arguments, upstream, folder), counters)
          .wait_until_ready(upstream, is_stopping);
    Executor executor(
        backend,
        {.save_idle = save_idle(flags),
         .own_codec = store_.is_lossy_when_full ? Codec::kExact : store_.coding.codec().id},
        counters);
    executor.post(attach(backend, counters, is_stopping));
    std::optional<Trainer> trainer;
    if (store_.coding.is_lossy())
      trainer.emplace(
          store_, asked_tokens_,
          Trainer::Parts{
              .executor = executor, .backend = backend, .store = store, .budget = budget});
    // What an earlier run has left would take room that nothing counts.
    if (!trainer) TrainingProgress(store_.path, budget).clear();

    const bool allows_tools = allows_tools_ || (!upstream_ && flags.allows_unauthenticated_tools());
    Proxy proxy({.upstream = upstream, .allows_unauthenticated_tools = allows_tools}, executor,
                backend, counters);
    listener.start(std::bind_front(&Proxy::answer, &proxy), proxy.limits());
    counters.note(
        fmt::format("listening on {}", HttpAddress{.host = host(), .port = listener.port()}.url()));
    for (; !is_stopping(); std::this_thread::sleep_for(kTick)) {
      if (supervisor) supervisor->keep_running();
    }
    counters.note("saving the slots; a second signal ends that");
    if (trainer) trainer->begin_to_stop();
    listener.stop();
    archivist.begin_to_finish();
    bool saved = executor.stop();
    saved = archivist.finish() && saved;
    Json totals = Json::object();
    for (const auto& [name, value] : counters.values()) totals[name] = value;
    if (context.wants_json()) context.print_json(totals);
    if (!saved)
      fail(ErrorKind::kIo, "not every slot could be saved to {}; the lines above say why",
           operands[0]);
  }

 private:
  std::string host() const { return host_.value_or(kLoopback); }

  Clock::duration save_idle(const ServerFlags& flags) const {
    const double seconds =
        std::min(save_idle_s_, kSavedWithinSleep * flags.sleep_seconds().value_or(HUGE_VAL));
    return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
  }

  void check_usage(Operands arguments) const {
    const ServerFlags flags(arguments);
    const auto require = [](bool holds, std::string_view otherwise) {
      if (!holds) fail(ErrorKind::kInvalidArgument, "{}", otherwise);
    };
    require(upstream_ || model_.given().is_given(),
            "serve needs --model GGUF to start llama-server, or --upstream URL and --slot-dir DIR "
            "for one that runs");
    require(!upstream_ || slot_folder_,
            "--upstream needs --slot-dir, the server's --slot-save-path");
    require(!upstream_ || (arguments.empty() && !program_),
            "with --upstream no server is started; leave out --server and the arguments after the "
            "archive");
    require(arguments.empty() || arguments[0].starts_with('-'),
            "serve takes one archive; the server's flags go after --");
    require(coding_.codec().keeps_rows, "--codec tokens keeps no cache to restore; choose another");
    require(!store_.is_lossy_when_full || store_.max_bytes != UINT64_MAX,
            "--when-full lossy needs a --max-size at which the archive is full");
    require(!store_.is_lossy_when_full || coding_.codec().id == Codec::kExact,
            "--when-full lossy stores recent sessions exactly; leave out --codec");
    require(!store_.is_lossy_when_full ||
                store_.trust.value_or(Origin::kContinued) >= Origin::kContinued,
            "with that --trust, the sessions that --when-full lossy keeps would never be restored; "
            "leave it out");
    require(!asked_tokens_ || store_.is_lossy_when_full || coding_.codec().is_lossy,
            "--train-after is for --codec lossy or --when-full lossy");
    for (const char* flag : {"-m", "--model", "--host"})
      require(!flags.value({flag}),
              fmt::format("give {} to kvtrie, before --, and not to the server", flag));
    require(
        upstream_ || is_loopback(host()) || allows_tools_ || !flags.has_unguarded_tools(),
        "the server's tools or MCP would be open to the network with no key; give it --api-key, "
        "listen on 127.0.0.1, or on a trusted network give --allow-unauthenticated-tools");
  }

  HttpAddress upstream_address(const ServerFlags& flags, int own_port) const {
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

  // Damage is no reason to leave clients without a server, but a slip of the user's is worth an
  // error.
  void check_archive(Context& context) const {
    std::error_code ignored;
    if (fs::is_directory(store_.path, ignored) ||
        !fs::is_directory(fs::absolute(store_.path).parent_path(), ignored))
      fail(ErrorKind::kIo, "{} cannot be an archive; give a file's name, in a folder that exists",
           store_.path.string());
    if (store_.max_bytes < kLeastUsefulBytes)
      context.warn(
          fmt::format("a --max-size of {} will hold hardly any session; a size has a unit, "
                      "as in 50G",
                      human_size(store_.max_bytes)));
    if (const ProfileFile* const profile = coding_.spec().options().profile;
        profile != nullptr && profile->profile().size_bytes() > store_.max_bytes) {
      context.warn(fmt::format(
          "the profile takes up to {} of the archive, so a --max-size of {} may hold no session",
          human_size(profile->profile().size_bytes()), human_size(store_.max_bytes)));
    }
    std::optional<Archive> archive;
    try {
      if (context.files().status(store_.path)) archive.emplace(store_.path);
    } catch (const Error& error) {
      return context.warn(fmt::format("nothing can be saved or restored for now: {}",
                                      explain(error, command_line_remedy)));
    }
    // With no profile, one is trained. But one that the user gives must serve, and any bound must
    // lie above its floor.
    const CodingSpec& coding = coding_.spec();
    const ModelIdentity& identity = model_.given().spec().identity();
    Archive* const opened = archive ? &*archive : nullptr;
    if (coding.is_lossy() && !coding.has_bases(opened, identity) &&
        coding.options().profile != nullptr)
      coding.check_bases(opened, identity, "a slot");
  }

  fs::path slot_folder(const ServerFlags& flags, std::optional<PrivateFolder>& own) const {
    std::optional<std::string> named = flags.value({"--slot-save-path"});
    if (!named) named = slot_folder_;
    const fs::path folder = named.value_or(store_.path.string() + ".slots");
    std::error_code ignored;
    if (!upstream_ && (!named || !fs::exists(folder, ignored))) own.emplace(folder);
    if (!fs::is_directory(folder, ignored))
      fail(ErrorKind::kIo, "{} is no folder; give the server's --slot-save-path as --slot-dir",
           folder.string());
    return fs::absolute(folder);
  }

  std::vector<std::string> command(Operands arguments, const HttpAddress& upstream,
                                   const fs::path& folder) const {
    std::vector<std::string> words{find_server(program_), "--model",
                                   fs::absolute(model_.given().settings().path.value_or("")),
                                   "--host", kLoopback};
    const ServerFlags flags(arguments);
    if (!flags.value({"--port"}))
      words.insert(words.end(), {"--port", std::to_string(upstream.port)});
    if (!flags.value({"--slot-save-path"})) words.insert(words.end(), {"--slot-save-path", folder});
    words.insert(words.end(), model_.arguments().begin(), model_.arguments().end());
    words.insert(words.end(), arguments.begin(), arguments.end());
    return words;
  }

  // A server that is away, or wants a key, is met at the first request that it accepts.
  static Met attach(LlamaBackend& backend, Counters& counters, const Abandoned& is_stopping) try {
    return backend.attach(is_stopping);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kIo) throw;
    counters.note(fmt::format(
        "caching begins with the first request that the server accepts; for now {}", error.what()));
    return {};
  }

  std::optional<std::string> upstream_;
  std::optional<std::string> slot_folder_;
  std::optional<std::string> program_;
  std::optional<std::string> host_;
  int port_ = 8080;
  double save_idle_s_ = 10;
  bool allows_tools_ = false;
  std::optional<size_t> asked_tokens_;
  StoreOptions store_;
  CodingFlags coding_;
  ServedModelFlags model_;
};

}  // namespace

std::unique_ptr<Command> make_serve() { return std::make_unique<Serve>(); }

}  // namespace kvtrie
