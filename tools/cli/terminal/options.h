#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace kvtrie {

// Binds a command's flags to its variables. This is the only code that includes
// Boost.ProgramOptions. A name is "long" or "long,s"; llama.cpp's "-ctk" is "long,ctk".
class Options {
 public:
  Options();
  ~Options();
  Options(const Options&) = delete;
  Options& operator=(const Options&) = delete;

  struct Flag {
    std::string name;
    std::vector<std::string> words;  // if it is a choice
  };

  using Setter = std::function<void(const std::string&)>;

  void flag(std::string_view name, bool& target, const char* help);
  void value(std::string_view name, const char* placeholder, const Setter& set, const char* help);
  // Adds a flag that may be given many times.
  void values(std::string_view name, const char* placeholder, const Setter& add, const char* help);
  void text(std::string_view name, const char* placeholder, std::optional<std::string>& target,
            const char* help);
  // Adds a flag whose value is one of `words`. `set` gets the index of the word chosen.
  void choice(std::string_view name, std::vector<std::string> words,
              const std::function<void(size_t)>& set, const char* help);

  // Adds a flag whose value lies from `least` to `most`. `Target` is a number, or an optional one.
  template <class Number, class Target>
  void number(std::string_view name, Target& target, Number least, Number most, const char* help) {
    constexpr bool kWhole = std::is_integral_v<Number>;
    value(
        name, kWhole ? "N" : "X",
        [=, &target](const std::string& word) {
          target = static_cast<Number>(parse_number(name, word, static_cast<double>(least),
                                                    static_cast<double>(most), kWhole));
        },
        help);
  }

  // If `takes_rest` is true once the flags are parsed, the words after `--` go to `rest`, and are
  // no operands.
  void rest(std::function<bool()> takes_rest, std::vector<std::string>& rest);

  // Returns the operands. Throws on a usage error.
  std::vector<std::string> parse(const std::vector<std::string>& arguments);
  // Lists the flags. Those named in `common`, with spaces between them, come first.
  std::string help(std::string_view common) const;
  const std::vector<Flag>& flags() const;

  static double parse_number(std::string_view name, const std::string& word, double least,
                             double most, bool whole);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kvtrie
