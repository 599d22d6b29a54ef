// Adds cache files to an archive, finds the longest stored prefix of a prompt, and reads one layer.
// Usage: kvtrie_sample ARCHIVE FILE...

#include <kvtrie/kvtrie.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc < 3) return 2;
  kvtrie::Store store(argv[1]);
  std::vector<kvtrie::NewEntry> files;
  for (const std::filesystem::path path : std::span(argv + 2, argv + argc))
    files.push_back({.name = path.filename(), .path = path});
  for (const kvtrie::Added& added : store.add(files))
    std::cout << added.entry.name << " shares " << added.shared_tokens << " tokens\n";

  std::vector<int32_t> prompt = store.tokens(files.back().name);
  prompt.push_back(42);
  if (const std::optional<kvtrie::Prefix> prefix = store.longest_prefix(prompt, std::nullopt)) {
    const kvtrie::Rows rows =
        store.read(prefix->name, {.layers = std::vector{0U}, .end_position = prefix->tokens});
    const kvtrie::Matrix& keys = rows.layers.front().keys;
    std::cout << prefix->name << " has " << prefix->tokens
              << " tokens of the prompt; its first K is " << keys.bytes.size() << " bytes of "
              << keys.dtype << '\n';
  }
  return store.verify().empty() ? 0 : 3;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
