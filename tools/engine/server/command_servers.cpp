#include "tools/engine/server/command_servers.h"

#include <random>

#include "codec/error.h"
#include "format/os/this_process.h"
#include "tools/engine/server/server_process.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

// A server takes no prompt that fills its context, which it rounds to this many cells.
constexpr uint32_t kSpareCells = 256;

class CommandServer : public ServerAccess {
 public:
  std::shared_ptr<SlotFile> create_file(uint64_t bytes) final { return folder_.create(bytes); }

 protected:
  // With `uses_memory`, the server must share this process's files.
  CommandServer(const fs::path& folder, bool uses_memory)
      : folder_(folder, uses_memory, folder, budget_) {
    folder_.try_memory(0, [](SlotFile&) {});
  }

  const fs::path& folder() const { return folder_.path(); }

 private:
  DiskBudget budget_{UINT64_MAX};
  SlotFolder folder_;
};

class StartedServer final : public CommandServer {
 public:
  StartedServer(ServerLaunch launch, std::unique_ptr<PrivateFolder> own, Abandoned is_abandoned)
      : CommandServer(fs::absolute(own ? own->path() : launch.slot_folder.value()),
                      !launch.slot_folder),
        launch_(std::move(launch)),
        own_folder_(std::move(own)),
        is_abandoned_(std::move(is_abandoned)) {
    // Unlike flags, variables are ignored by a build that lacks the option. Nobody else uses this
    // server, so it needs neither a cache in memory nor checkpoints.
    for (const char* const name :
         {"LLAMA_ARG_CACHE_RAM", "LLAMA_ARG_CTX_CHECKPOINTS", "LLAMA_ARG_PREFILL_ASSISTANT"})
      set_environment_default(name, "0");
  }

  bool has_fixed_context() const override { return false; }

  void open_context(const ContextOptions& options) override {
    ContextOptions wanted = options;
    if (launch_.may_stand_in(options.tokens, options.tokens + kSpareCells))
      wanted.tokens += kSpareCells;
    ContextOptions resized = wanted;
    resized.tokens = context_.tokens;
    if (process_ && resized == context_ && context_.tokens >= wanted.tokens &&
        launch_.may_stand_in(options.tokens, context_.tokens))
      return;
    process_.reset();
    context_ = wanted;
    is_new_ = true;
    const HttpAddress address{
        .host = kLoopback, .port = free_server_port(), .prefix = launch_.route_prefix};
    // llama.cpp has no other switch for it.
    set_environment("LLAMA_ATTN_ROT_DISABLE", wanted.rotation ? "0" : "1");
    process_
        .emplace(launch_.command(wanted, address.port, folder()),
                 launch_.shows_log ? ServerProcess::Log::kShown : ServerProcess::Log::kKept)
        .wait_until_ready(address, is_abandoned_);
    client_ = LlamaClient(address, launch_.credentials).until(is_abandoned_);
  }

  void with_slot(const std::function<void(const HeldSlot&)>& step) override {
    if (!process_) open_context(launch_.first_context);
    step({.client = client_.value(), .is_new = std::exchange(is_new_, false)});
  }

 private:
  ServerLaunch launch_;
  std::unique_ptr<PrivateFolder> own_folder_;
  Abandoned is_abandoned_;
  ContextOptions context_;
  std::optional<ServerProcess> process_;
  std::optional<LlamaClient> client_;
  bool is_new_ = true;
};

class RunningServer final : public CommandServer {
 public:
  RunningServer(const LlamaClient& client, const fs::path& folder, Abandoned is_abandoned)
      : CommandServer(fs::absolute(folder), false),
        client_(client.until(std::move(is_abandoned))) {}

  // What the slot holds may have come from lossy rows, which no other client has asked for.
  ~RunningServer() override {
    try {
      if (slot_) client_.until({}).erase(*slot_);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The server has gone, and its slots with it.
    }
  }
  RunningServer(const RunningServer&) = delete;
  RunningServer& operator=(const RunningServer&) = delete;

  void with_slot(const std::function<void(const HeldSlot&)>& step) override {
    const bool is_new = !slot_;
    if (!slot_) slot_ = client_.props().slots - 1;
    step({.client = client_, .id = *slot_, .is_new = is_new});
  }

 private:
  LlamaClient client_;
  std::optional<uint32_t> slot_;
};

}  // namespace

std::shared_ptr<ServerAccess> start_server(ServerLaunch launch, Abandoned is_abandoned) {
  std::unique_ptr<PrivateFolder> own;
  if (std::error_code ignored;
      !launch.slot_folder || !fs::is_directory(*launch.slot_folder, ignored)) {
    own = std::make_unique<PrivateFolder>(launch.slot_folder.value_or(
        scratch_path().parent_path() / fmt::format("kvtrie-slots-{:08x}", std::random_device{}())));
  }
  return std::make_shared<StartedServer>(std::move(launch), std::move(own),
                                         std::move(is_abandoned));
}

std::shared_ptr<ServerAccess> use_running_server(const LlamaClient& client,
                                                 const fs::path& slot_folder,
                                                 Abandoned is_abandoned) {
  if (std::error_code ignored; !fs::is_directory(slot_folder, ignored))
    fail(ErrorKind::kIo, Remedy::kGiveItsSlotFolder, "the server's folder {} is not there",
         slot_folder.string());
  return std::make_shared<RunningServer>(client, slot_folder, std::move(is_abandoned));
}

}  // namespace kvtrie
