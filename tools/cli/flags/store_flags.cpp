#include "tools/cli/flags/store_flags.h"

namespace kvtrie {

void declare_trust(Options& options, std::optional<Origin>& trust, const char* help) {
  options.choice(
      "trust", {kTrustNames.begin(), kTrustNames.end()},
      [&trust](size_t i) { trust = static_cast<Origin>(i); }, help);
}

void declare_labels(Options& options, Labels& labels) {
  options.values(
      "meta", "KEY=VALUE",
      [&labels](const std::string& word) {
        const size_t equals = word.find('=');
        if (equals == 0 || equals == std::string::npos)
          fail(ErrorKind::kInvalidArgument, "--meta takes KEY=VALUE, not '{}'", word);
        labels[word.substr(0, equals)] = word.substr(equals + 1);
      },
      "a label for the session");
}

void StoreFlags::declare(Options& options) {
  options.flag("replace", replace, "replace a session that has the same name and other bytes");
  declare_labels(options, labels);
  coding.declare(options);
}

}  // namespace kvtrie
