#include "tools/cli/terminal/options.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <boost/program_options.hpp>
#include <charconv>
#include <cmath>
#include <map>
#include <ranges>
#include <sstream>

#include "codec/error.h"

namespace kvtrie {

namespace po = boost::program_options;

namespace {

constexpr unsigned kHelpColumns = 100;
constexpr unsigned kLeastTextColumns = 60;

std::string long_name(std::string_view name) { return std::string(name.substr(0, name.find(','))); }

}  // namespace

struct Options::State {
  po::options_description description{kHelpColumns, kLeastTextColumns};
  std::map<std::string, std::string> aliases;
  std::vector<Flag> flags;
  std::function<bool()> takes_rest;
  std::vector<std::string>* rest = nullptr;

  void add(std::string_view name, const po::value_semantic* semantic, std::string help) {
    flags.push_back({.name = long_name(name)});
    std::string spelling(name);
    if (const size_t comma = name.find(',');
        comma != std::string::npos && name.size() > comma + 2) {
      spelling = long_name(name);
      const std::string alias = fmt::format("-{}", name.substr(comma + 1));
      aliases[alias] = spelling;
      help += fmt::format(" (also {})", alias);
    }
    description.add_options()(spelling.c_str(), semantic, help.c_str());
  }
};

Options::Options() : state_(std::make_unique<State>()) {}
Options::~Options() = default;

void Options::flag(std::string_view name, bool& target, const char* help) {
  state_->add(name, po::bool_switch(&target), help);
}

void Options::value(std::string_view name, const char* placeholder, const Setter& set,
                    const char* help) {
  state_->add(name, po::value<std::string>()->value_name(placeholder)->notifier(set), help);
}

void Options::values(std::string_view name, const char* placeholder, const Setter& add,
                     const char* help) {
  const auto add_all = [add](const std::vector<std::string>& words) {
    std::ranges::for_each(words, add);
  };
  state_->add(name,
              po::value<std::vector<std::string>>()->value_name(placeholder)->notifier(add_all),
              help);
}

void Options::text(std::string_view name, const char* placeholder,
                   std::optional<std::string>& target, const char* help) {
  value(name, placeholder, [&target](const std::string& word) { target = word; }, help);
}

void Options::choice(std::string_view name, std::vector<std::string> words,
                     const std::function<void(size_t)>& set, const char* help) {
  const std::string listed = fmt::format("{}; {}", fmt::join(words, ", "), help);
  value(
      name, "WORD",
      [name, set, words](const std::string& word) {
        const auto found = std::ranges::find(words, word);
        if (found == words.end()) {
          fail(ErrorKind::kInvalidArgument, "--{} takes one of {}, not '{}'", long_name(name),
               fmt::join(words, ", "), word);
        }
        set(static_cast<size_t>(found - words.begin()));
      },
      listed.c_str());
  state_->flags.back().words = std::move(words);
}

void Options::rest(std::function<bool()> takes_rest, std::vector<std::string>& rest) {
  state_->takes_rest = std::move(takes_rest);
  state_->rest = &rest;
}

double Options::parse_number(std::string_view name, const std::string& word, double least,
                             double most, bool whole) {
  double number = NAN;
  const char* const end = word.data() + word.size();
  if (std::from_chars(word.data(), end, number).ptr != end ||
      !(number >= least && number <= most) || (whole && number != std::floor(number))) {
    fail(ErrorKind::kInvalidArgument, "--{} takes a {}number from {:.10g} to {:.10g}, not '{}'",
         long_name(name), whole ? "whole " : "", least, most, word);
  }
  return number;
}

std::vector<std::string> Options::parse(const std::vector<std::string>& arguments) try {
  ptrdiff_t after_dashes = 0;
  // A flag's value is the next word, whatever it looks like: a prompt may well begin with a dash.
  const auto take_flag = [&](std::vector<std::string>& rest) -> std::vector<po::option> {
    const std::string& word = rest.front();
    if (word == "--" && after_dashes == 0) after_dashes = std::ssize(rest) - 1;
    const auto alias = state_->aliases.find(word);
    const std::string key = alias != state_->aliases.end() ? alias->second
                            : word.starts_with("--")       ? word.substr(2)
                                                           : word;
    const po::option_description* const known = word.starts_with('-') && !key.empty()
                                                    ? state_->description.find_nothrow(key, false)
                                                    : nullptr;
    if (known == nullptr || known->semantic()->max_tokens() == 0 || rest.size() < 2) return {};
    po::option option(known->long_name(), {rest[1]});
    option.original_tokens = {rest[0], rest[1]};
    rest.erase(rest.begin(), rest.begin() + 2);
    return {option};
  };
  // No abbreviations, since a flag added later could make them ambiguous.
  const po::parsed_options parsed =
      po::command_line_parser(arguments)
          .options(state_->description)
          .extra_style_parser(take_flag)
          .style(po::command_line_style::default_style & ~po::command_line_style::allow_guessing)
          .run();
  po::variables_map variables;
  po::store(parsed, variables);
  po::notify(variables);
  std::vector<std::string> operands =
      po::collect_unrecognized(parsed.options, po::include_positional);
  if (state_->takes_rest && state_->takes_rest()) {
    state_->rest->assign(operands.end() - after_dashes, operands.end());
    operands.erase(operands.end() - after_dashes, operands.end());
  }
  return operands;
} catch (const po::error& error) {
  fail(ErrorKind::kInvalidArgument, "{}; --help lists the options", error.what());
}

const std::vector<Options::Flag>& Options::flags() const { return state_->flags; }

std::string Options::help(std::string_view common) const {
  po::options_description first("Common options", kHelpColumns, kLeastTextColumns);
  po::options_description rest(common.empty() ? "Options" : "Other options", kHelpColumns,
                               kLeastTextColumns);
  auto options = state_->description.options();
  for (const auto word : std::views::split(common, ' ')) {
    const auto option = std::ranges::find(options, std::string(word.begin(), word.end()),
                                          [](const auto& known) { return known->long_name(); });
    if (option == options.end()) throw std::logic_error("a common flag was never declared");
    first.add(*option);
    options.erase(option);
  }
  for (const auto& option : options) rest.add(option);
  const unsigned width = state_->description.get_option_column_width();
  std::ostringstream text;
  if (!common.empty()) {
    first.print(text, width);
    text << '\n';
  }
  rest.print(text, width);
  return text.str();
}

}  // namespace kvtrie
