#pragma once

#include "tools/cli/flags/served_model.h"
#include "tools/cli/flags/server_flags.h"
#include "tools/serve/service.h"

namespace kvtrie {

// The flags of `serve` that say which server it stands in front of, and where it listens. That
// server is one of three kinds: it runs already, it is started for --model, or it is a whole
// command that is **wrapped**.
class ProxiedServer {
 public:
  void declare(Options& options);

  // Takes in the words after the archive, and throws if they and the flags do not go together.
  void read(Operands words, bool isolates_keys);

  // The proxy listens here.
  std::string host() const { return host_.value_or(kLoopback); }
  int port() const { return port_.value_or(kUsualPort); }

  ServedModelFlags& model() { return model_; }
  Operands arguments() const { return arguments_; }

  // Fills in all that the options say of the server. This object must outlive them.
  void describe(ServiceOptions& options, int own_port, Counters& counters, Context& context);

 private:
  static constexpr int kUsualPort = 8080;

  void unwrap(Operands words);
  void check_usage() const;
  HttpAddress address(int own_port) const;
  void choose_slot_folder(ServiceOptions& options) const;
  ServerCommand command(const ServiceOptions& options, Context& context) const;
  ServerSettings settings_of(const std::vector<std::string>* routed, Counters& counters,
                             Context& context);

  std::optional<std::string> upstream_;
  std::optional<std::string> slot_folder_;
  std::optional<std::string> program_;
  std::optional<std::string> host_;
  std::optional<int> port_;
  std::optional<double> save_idle_s_;
  bool stands_in_ = false;
  bool allows_tools_ = false;
  ServedModelFlags model_;

  bool is_wrapped_ = false;
  std::vector<std::string> arguments_;  // These are the server's own.
  std::mutex identifying_;              // The stations share the command's threads for that.
};

}  // namespace kvtrie
