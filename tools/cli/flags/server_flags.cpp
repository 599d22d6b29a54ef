#include "tools/cli/flags/server_flags.h"

#include <algorithm>
#include <cstdlib>

namespace kvtrie {
namespace {

// These change a cache too, and are known by their text.
constexpr auto kOtherSettings =
    std::to_array<std::pair<std::string_view, size_t>>({{"--override-kv", 1},
                                                        {"--control-vector", 1},
                                                        {"--control-vector-scaled", 1},
                                                        {"--control-vector-layer-range", 2}});

// The server itself refuses a value that is no number.
double number_of(const std::optional<std::string>& word) {
  return word ? std::strtod(word->c_str(), nullptr) : 0;
}

}  // namespace

std::string canonical_server_word(std::string word) {
  if (word.starts_with("--")) std::ranges::replace(word, '_', '-');
  return word;
}

std::optional<std::string> ServerFlags::value(std::initializer_list<std::string_view> names,
                                              const char* variable) const {
  std::optional<std::string> found;
  if (const char* const set = variable != nullptr ? std::getenv(variable) : nullptr) found = set;
  for (size_t i = 0; i + 1 < arguments_.size(); ++i) {
    if (std::ranges::count(names, canonical_server_word(arguments_[i])) != 0)
      found = arguments_[i + 1];
  }
  return found;
}

bool ServerFlags::is_on(std::initializer_list<std::string_view> on,
                        std::initializer_list<std::string_view> off,
                        std::initializer_list<const char*> variables) const {
  constexpr auto kTruths = std::to_array<std::string_view>({"1", "on", "true", "enabled"});
  bool state = std::ranges::any_of(variables, [&](const char* variable) {
    return std::ranges::count(kTruths, value({}, variable).value_or("")) != 0;
  });
  for (const std::string& word : arguments_) {
    const std::string flag = canonical_server_word(word);
    state = std::ranges::count(on, flag) != 0 || (state && std::ranges::count(off, flag) == 0);
  }
  return state;
}

std::vector<std::string> ServerFlags::other_settings() const {
  std::vector<std::string> settings;
  for (size_t i = 0; i < arguments_.size(); ++i) {
    const std::string flag = canonical_server_word(arguments_[i]);
    for (const auto& [name, values] : kOtherSettings) {
      for (size_t v = 1; flag == name && v <= values && i + v < arguments_.size(); ++v)
        settings.push_back(fmt::format("{}={}", name.substr(2), arguments_[i + v]));
    }
  }
  return settings;
}

std::string ServerFlags::api_prefix() const {
  return value({"--api-prefix"}, "LLAMA_ARG_API_PREFIX").value_or("");
}

std::optional<std::string> ServerFlags::repository() const {
  return value({"-hf", "-hfr", "--hf-repo"}, "LLAMA_ARG_HF_REPO");
}

bool ServerFlags::may_download() const {
  // The presets, such as --fim-qwen-7b-default, name no model of their own.
  return repository() || !value({"-m", "--model"}, "LLAMA_ARG_MODEL") ||
         value({"-mu", "--model-url", "-mmu", "--mmproj-url", "-hfd", "-hfrd", "--hf-repo-draft"});
}

std::optional<std::string> ServerFlags::obstacle() const {
  if (value({"--host"}, "LLAMA_ARG_HOST").value_or("").ends_with(".sock"))
    return "kvtrie cannot listen on a Unix socket";
  if (value({"--ssl-key-file"}, "LLAMA_ARG_SSL_KEY_FILE")) return "kvtrie speaks only plain HTTP";
  return std::nullopt;
}

std::vector<std::string> ServerFlags::without(std::initializer_list<std::string_view> names) const {
  std::vector<std::string> rest;
  for (size_t i = 0; i < arguments_.size(); ++i) {
    if (i + 1 < arguments_.size() &&
        std::ranges::count(names, canonical_server_word(arguments_[i])) != 0) {
      ++i;
    } else {
      rest.push_back(arguments_[i]);
    }
  }
  return rest;
}

std::optional<double> ServerFlags::sleep_seconds() const {
  const double seconds = number_of(value({"--sleep-idle-seconds"}));
  return seconds > 0 ? std::optional(seconds) : std::nullopt;
}

uint32_t ServerFlags::shared_cells(uint32_t slots) const {
  const double each = number_of(value({"--kv-unified-per-slot"}, "LLAMA_ARG_KV_UNIFIED_PER_SLOT"));
  const std::optional<std::string> context = value({"-c", "--ctx-size"}, "LLAMA_ARG_CTX_SIZE");
  const double cells = each <= 0 ? 0 : context ? number_of(context) : each * slots;
  return cells > 0 && cells <= UINT32_MAX ? static_cast<uint32_t>(cells) : 0;
}

uint32_t ServerFlags::min_chunk() const {
  const double tokens = number_of(value({"--cache-reuse"}, "LLAMA_ARG_CACHE_REUSE"));
  return tokens > 0 && tokens <= UINT32_MAX ? static_cast<uint32_t>(tokens) : 0;
}

bool ServerFlags::allows_unauthenticated_tools() const {
  return is_on({"--allow-unauthenticated-tools"}, {}, {"LLAMA_ARG_ALLOW_UNAUTHENTICATED_TOOLS"});
}

bool ServerFlags::has_unguarded_tools() const {
  const auto has = [&](std::string_view name, const char* variable) {
    return !value({name}, variable).value_or("").empty();
  };
  const bool has_tools =
      has("--tools", "LLAMA_ARG_TOOLS") ||
      has("--mcp-servers-config", "LLAMA_ARG_MCP_SERVERS_CONFIG") ||
      has("--mcp-servers-json", "LLAMA_ARG_MCP_SERVERS_JSON") ||
      is_on({"-ag", "--agent"}, {"-no-ag", "--no-agent"}, {"LLAMA_ARG_AGENT"}) ||
      is_on({"--ui-mcp-proxy", "--webui-mcp-proxy"}, {"--no-ui-mcp-proxy", "--no-webui-mcp-proxy"},
            {"LLAMA_ARG_UI_MCP_PROXY", "LLAMA_ARG_WEBUI_MCP_PROXY"});
  const bool has_key =
      has("--api-key", "LLAMA_API_KEY") || has("--api-key-file", "LLAMA_ARG_API_KEY_FILE");
  return has_tools && !has_key && !allows_unauthenticated_tools();
}

}  // namespace kvtrie
