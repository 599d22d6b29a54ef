#include "tools/serve/service.h"

#include "tools/serve/proxy_files.h"

namespace kvtrie {
namespace {

constexpr std::chrono::milliseconds kTick{50};

// An archive in a folder that cannot be written can still be restored from.
std::unique_ptr<ProxyFile> open_proxy_file(const ServiceOptions& options, Counters& counters) {
  std::unique_ptr<ProxyFile> file;
  counters.attempt("`kvtrie forget` will not reach this server", [&] {
    file = std::make_unique<ProxyFile>(options.stations.store.path, options.slot_folder);
  });
  return file;
}

std::unique_ptr<PrivateFolder> make_slot_folder(const ServiceOptions& options) {
  return options.owns_slot_folder ? std::make_unique<PrivateFolder>(options.slot_folder) : nullptr;
}

// A router may run models that no request has named since the proxy started.
void erase_all_slots(const LlamaClient& client) {
  if (!client.props().is_router) return erase_slots(client);
  for (const RoutedModel& model : routed_models(client)) {
    if (model.is_running) erase_slots(client.for_model(model.id));
  }
}

class Service {
 public:
  Service(const ServiceOptions& options, HttpServer& listener, Counters& counters,
          const Abandoned& is_stopping)
      : options_(options),
        store_(options.stations.store),
        listener_(listener),
        counters_(counters),
        is_stopping_(is_stopping) {}

  ~Service() {
    listener_.stop();
    if (own_folder_ && file_ && !file_->read_others().empty()) own_folder_->keep();
  }
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;

  ServiceEnd run() {
    if (!start()) return {.server_status = supervisor_.value().exit_status()};
    ServiceEnd end;
    for (; !is_stopping_() && !end.server_status; std::this_thread::sleep_for(kTick)) {
      stations_.sweep();
      if (file_) take_order(*file_);
      if (supervisor_ && stands_in()) end.server_status = supervisor_->exit_status();
      if (supervisor_ && !stands_in()) supervisor_->keep_running();
    }

    counters_.note(end.server_status
                       ? fmt::format("the server ended with status {}", *end.server_status)
                       : "saving the slots; a second signal ends that");
    stations_.end_training();
    listener_.stop();
    archivist_.begin_to_finish();
    // The slots of a server that has ended are gone, but those that it has saved are stored.
    if (!end.server_status)
      end.has_saved_all = stations_.close_all([&](auto) { archivist_.finish(); }, {});
    end.has_saved_all = archivist_.finish() && end.has_saved_all;
    return end;
  }

 private:
  bool stands_in() const { return options_.launch && options_.launch->stands_in; }
  const HttpAddress& upstream() const { return options_.stations.upstream; }

  std::unique_ptr<Dashboard> make_dashboard() {
    if (!options_.render_page) return nullptr;
    return std::make_unique<Dashboard>(
        options_.host, options_.dashboard_token, [this](const Dashboard::Query& query) {
          return options_.render_page(query, archivist_.unwritten_record());
        });
  }

  // Returns false if the server that the proxy stands in for has ended.
  bool start() {
    const auto listen = [&] {
      listener_.start(std::bind_front(&Proxy::answer, &proxy_), proxy_.limits());
    };
    // What an earlier run has left would take room that nothing counts.
    if (!store_.coding.is_lossy() && (!file_ || file_->read_others().empty()))
      TrainingProgress::clear_all(store_.path);
    if (options_.launch) supervisor_.emplace(*options_.launch, counters_);
    // A launcher watches its server load, and needs it even if nothing can be cached.
    if (stands_in()) listen();
    try {
      if (supervisor_) supervisor_->wait_until_ready(upstream(), is_stopping_);
    } catch (const Error&) {
      if (stands_in() && supervisor_.value().exit_status()) return false;
      throw;
    }
    if (stands_in()) {
      counters_.attempt("nothing is cached", [&] { proxy_.attach(is_stopping_); });
    } else {
      proxy_.attach(is_stopping_);
      listen();
    }
    const HttpAddress own{.host = options_.host, .port = listener_.port()};
    if (dashboard_) {
      const bool is_wildcard = own.host == "0.0.0.0" || own.host == "::";
      const HttpAddress page{.host = is_wildcard ? kLoopback : own.host, .port = own.port};
      options_.announce(fmt::format("the dashboard is at {}{}", page.url(), dashboard_->target()));
    }
    counters_.note(fmt::format("listening on {}", own.url()));
    return true;
  }

  void take_order(ProxyFile& file) try {
    const std::optional<int64_t> order = file.open_order();
    is_forgetting_ = order || file.is_forgetting();
    if (!order) return;
    Cleared cleared = Cleared::kFailed;
    // The command may be interrupted while a long reply is awaited.
    const Abandoned is_called_off = [&] { return is_stopping_() || !file.is_forgetting(); };
    counters_.attempt("the server was not cleared", [&] {
      if (is_called_off()) return;
      stations_.close_all([&](auto closed) { cleared = clear_server(closed); }, is_called_off);
    });
    // A proxy that is stopping answers by its end, once it has stored what it had.
    if (!is_stopping_()) file.answer(*order, cleared);
  } catch (const Error& error) {
    if (counters_.is_news(error.what())) counters_.warn(error.what());
  }

  // No route clears the server's own cache in memory.
  Cleared clear_server(std::span<const std::shared_ptr<Station>> closed) {
    archivist_.flush(is_stopping_);
    if (!supervisor_) {
      counters_.note("erasing the server's slots, for `kvtrie forget`");
      if (!closed.empty()) eraser_ = closed.front()->backend().client({}).for_model({});
      erase_all_slots(eraser_);
      return Cleared::kSlotsErased;
    }
    counters_.note("starting the server again, for `kvtrie forget`");
    supervisor_->restart();
    counters_.attempt("the server is not ready",
                      [&] { supervisor_->wait_until_ready(upstream(), is_stopping_); });
    return Cleared::kRestarted;
  }

  const ServiceOptions& options_;
  const StoreOptions& store_;
  HttpServer& listener_;
  Counters& counters_;
  const Abandoned& is_stopping_;

  std::unique_ptr<ProxyFile> file_ = open_proxy_file(options_, counters_);
  std::unique_ptr<PrivateFolder> own_folder_ = make_slot_folder(options_);
  DiskBudget budget_{store_.max_bytes, file_.get()};
  SlotFolder slots_{options_.slot_folder, options_.prefers_memory, store_.path, budget_};
  SessionFinder finder_{store_, counters_};
  Archivist archivist_{store_, budget_, slots_, counters_};
  SlotStore parts_{
      .folder = slots_, .finder = finder_, .archivist = archivist_, .counters = counters_};
  std::optional<Supervisor> supervisor_;
  LlamaClient eraser_{upstream()};  // This keeps the last credentials that were accepted.
  std::atomic<bool> is_forgetting_ = false;
  Stations stations_{options_.stations,
                     {.store = parts_, .budget = budget_, .is_forgetting = is_forgetting_}};
  std::unique_ptr<Dashboard> dashboard_ = make_dashboard();
  Proxy proxy_{{.upstream = upstream(),
                .allows_unauthenticated_tools = options_.allows_unauthenticated_tools,
                .isolates_keys = options_.stations.isolates_keys,
                .dashboard = dashboard_.get()},
               stations_,
               parts_};
};

}  // namespace

ServiceEnd run_service(const ServiceOptions& options, HttpServer& listener, Counters& counters,
                       const Abandoned& is_stopping) {
  return Service(options, listener, counters, is_stopping).run();
}

}  // namespace kvtrie
