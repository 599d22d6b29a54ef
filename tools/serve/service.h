#pragma once

#include "tools/library/serving_record.h"
#include "tools/serve/proxy.h"
#include "tools/serve/supervisor.h"

namespace kvtrie {

struct ServiceOptions {
  StationOptions stations;
  std::string host;  // The proxy listens here.
  bool allows_unauthenticated_tools = false;

  std::filesystem::path slot_folder;
  bool owns_slot_folder = false;  // It is created, and removed at the end.
  bool prefers_memory = false;

  std::optional<ServerCommand> launch;  // Without this, the server runs already.

  // If this is set, there is a dashboard. It is given what is not yet in the serving record.
  std::function<std::string(const Dashboard::Query&, const ServingRecord& unwritten)> render_page;
  std::string dashboard_token;
  std::function<void(std::string_view)> announce;  // This prints a line even if the log is quiet.
};

struct ServiceEnd {
  bool has_saved_all = true;
  // This is set if the proxy has stood in for a server, which has ended.
  std::optional<int> server_status;
};

// Serves the listener's clients until `is_stopping` is true, and then saves the slots.
ServiceEnd run_service(const ServiceOptions& options, HttpServer& listener, Counters& counters,
                       const Abandoned& is_stopping);

}  // namespace kvtrie
