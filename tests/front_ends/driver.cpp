// Lets test_front_ends.py call the C++ API: `driver ARCHIVE MODEL VERB WORD...`. It prints a result
// on each line. After an error it prints the message, and exits as the commands would.

#include <kvtrie/kvtrie.h>

#include <iostream>

namespace {

using Words = std::span<const std::string>;

void print(const std::vector<std::string>& lines) {
  for (const std::string& line : lines) std::cout << line << '\n';
}

// The words are a level of trust, a path for the restored file, and the tokens.
void restore(kvtrie::Store& store, const std::optional<kvtrie::Model>& model, Words words) {
  const std::map<std::string, kvtrie::Trust> trusts{{"computed", kvtrie::Trust::kComputed},
                                                    {"imported", kvtrie::Trust::kImported},
                                                    {"lossy", kvtrie::Trust::kLossy},
                                                    {"any", kvtrie::Trust::kAny}};
  std::vector<int32_t> tokens;
  for (const std::string& word : words.subspan(2)) tokens.push_back(std::stoi(word));
  const std::optional<kvtrie::Prefix> found = store.find_prefix(tokens, model, trusts.at(words[0]));
  if (!found) return;
  store.unpack(found->name, words[1], model);
  print({found->name, std::to_string(found->tokens)});
}

void run(kvtrie::Store& store, const std::optional<kvtrie::Model>& model, const std::string& verb,
         Words words) {
  const auto from = [&](size_t first) {
    return std::vector(words.subspan(first).begin(), words.end());
  };
  if (verb == "add") {
    const kvtrie::NewEntry entry{.name = words[0], .path = words[1]};
    store.add({&entry, 1}, {.model = model});
  } else if (verb == "label") {
    store.label(words.first(1), {.labels = {{"by", "test"}}, .origin = words[1]});
  } else if (verb == "restore") {
    restore(store, model, words);
  } else if (verb == "evict") {
    print(store.compact({.max_bytes = std::stoull(words[0]), .pins = from(1)}).evicted);
  } else if (verb == "remove") {
    store.remove(words);
  } else if (verb == "verify") {
    print(store.verify());
  } else if (verb == "copy") {
    store.copy(words[0], {.names = from(1)});
  } else if (verb == "copy_into") {
    store.copy_into(words[0], {.names = from(1)});
  } else if (verb == "repair") {
    print(store.repair(words[0]).lost);
  } else if (verb == "convert") {
    store.convert(words[0], words[1],
                  {.format = words[2], .prefix = std::stoul(words[3]), .model = model});
  } else if (verb == "inspect") {
    for (const kvtrie::EntryDetails& one : store.inspect().sessions) {
      std::cout << one.entry.name << ' ' << one.origin << ' ' << one.uses << ' ' << one.stored_bytes
                << ' ' << one.own_bytes << ' ' << one.stored_s << '\n';
    }
  } else {
    throw std::invalid_argument("there is no verb " + verb);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  kvtrie::Store store(words.at(0));
  const std::optional<kvtrie::Model> model =
      words.at(1).empty() ? std::nullopt : std::optional(kvtrie::Model::of(words[1]));
  run(store, model, words.at(2), Words(words).subspan(3));
  return 0;
} catch (const kvtrie::Error& error) {
  std::cerr << error.what() << '\n';
  return static_cast<int>(error.kind()) + 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 100;
}
