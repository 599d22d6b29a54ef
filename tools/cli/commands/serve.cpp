#include <cstdlib>

#include "format/os/resources.h"
#include "tools/cli/flags/proxied_server.h"
#include "tools/cli/flags/store_flags.h"
#include "tools/cli/remedies.h"
#include "tools/cli/report/dashboard_page.h"
#include "tools/cli/terminal/json.h"
#include "tools/cli/terminal/text.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

// Below this, the size limit hardly covers an empty archive and the room that is kept free.
constexpr uint64_t kLeastUsefulBytes = 64 << 10;

class Serve final : public Command {
 public:
  Usage usage() const override {
    return {
        "ARCHIVE (-- COMMAND | --model GGUF [-- FLAGS] | --upstream URL --slot-dir DIR)", 1,
        SIZE_MAX,
        "A proxy for llama-server, with one model or a router of several. It restores each "
        "prompt's "
        "longest\n"
        "stored prefix, and saves a slot when it is idle, before it is taken over or unloaded, and "
        "on Ctrl-C\n"
        "or SIGTERM. The first form runs a whole llama-server command, and listens where that "
        "would have.\n"
        "The second starts the server for a model. Both start it again if it ends. The third "
        "stands in front\n"
        "of one that runs with --slot-save-path DIR. /metrics has counters for Prometheus.",
        "kvtrie serve chats.kvt --max-size 50G -- llama-server -m model.gguf -c 32768"};
  }

  void declare(Options& options) override {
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
    options.choice(
        "isolate", {"none", "keys"}, [this](size_t i) { isolates_keys_ = i == 1; },
        "with keys, no API key reuses what another has sent (default: none)");
    options.flag("dashboard", has_dashboard_,
                 "serve a page with the conversations at /kvtrie/, and print its address");
    declare_trust(options, store_.trust,
                  "which sessions may be restored; the default, imported, leaves out lossy ones "
                  "unless the codec is "
                  "lossy, and context-shifted ones");
    declare_labels(options, store_.labels);
    coding_.declare(options);
    server_.declare(options);
  }

  void run(Operands operands, Context& context) override {
    store_.path = operands[0];
    if (store_.path.filename() == "llama-server")
      fail(ErrorKind::kInvalidArgument,
           "serve needs the archive's name first, as in chats.kvt -- llama-server ...");
    server_.read(operands.subspan(1), isolates_keys_);
    check_usage();
    if (store_.is_lossy_when_full) coding_.choose_lossy();
    economise_on_threads();
    HttpServer listener(server_.host(), server_.port());
    server_.model().load(server_.arguments(), coding_, context);
    store_.coding = coding_.spec();
    store_.threads = context.runtime().pool.threads();
    check_archive(context);

    std::mutex log;
    const auto logged = [&](void (Context::*write)(std::string_view)) {
      return [&log, &context, write](std::string_view line) {
        const std::scoped_lock lock(log);
        (context.*write)(line);
      };
    };
    Counters counters(logged(&Context::note), logged(&Context::warn), command_line_remedy);
    ServiceOptions options{.stations = {.isolates_keys = isolates_keys_,
                                        .store = store_,
                                        .training = {.asked_tokens = asked_tokens_}},
                           .announce = logged(&Context::error)};
    server_.describe(options, listener.port(), counters, context);
    if (has_dashboard_) {
      options.render_page = std::bind_front(dashboard_page, std::cref(store_));
      if (const char* const token = std::getenv("KVTRIE_DASHBOARD_TOKEN"))
        options.dashboard_token = token;
    }
    const ServiceEnd end =
        run_service(options, listener, counters, [&] { return context.is_interrupted(); });

    Json totals = Json::object();
    for (const auto& [name, value] : counters.values()) totals[name] = value;
    if (context.wants_json()) context.print_json(totals);
    if (end.server_status) return context.set_exit_status(*end.server_status);
    if (!end.has_saved_all)
      fail(ErrorKind::kIo, "not every slot could be saved to {}; the lines above say why",
           operands[0]);
  }

 private:
  void check_usage() const {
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
  }

  // Damage is no reason to leave clients without a server, but a slip of the user's is worth an
  // error.
  void check_archive(Context& context) {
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
    const ModelIdentity& identity = server_.model().given().spec().identity();
    Archive* const opened = archive ? &*archive : nullptr;
    if (coding.is_lossy() && !coding.has_bases(opened, identity) &&
        coding.options().profile != nullptr)
      coding.check_bases(opened, identity, "a slot");
  }

  bool isolates_keys_ = false;
  bool has_dashboard_ = false;
  std::optional<size_t> asked_tokens_;
  StoreOptions store_;
  CodingFlags coding_;
  ProxiedServer server_;
};

}  // namespace

std::unique_ptr<Command> make_serve() { return std::make_unique<Serve>(); }

}  // namespace kvtrie
