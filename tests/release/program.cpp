// A program written against release 1.0, which uses every declaration of its header.
// Usage: program MODEL.gguf SLOT, in an empty folder. SLOT is that model's f16 cache of a text.
//
// Lists have two items where they can, and every field is given or read. That way a struct whose
// size or layout has changed is noticed when the program is compiled with the header of 1.0.

#include <kvtrie/kvtrie.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <iterator>
#include <source_location>
#include <type_traits>

namespace {

namespace fs = std::filesystem;
using kvtrie::ErrorKind;
using Labels = std::map<std::string, std::string>;
using Tokens = std::vector<int32_t>;
using Where = std::source_location;

static_assert(std::is_base_of_v<std::runtime_error, kvtrie::Error>);
static_assert(std::is_same_v<std::underlying_type_t<ErrorKind>, uint8_t>);
static_assert(ErrorKind::kIo == ErrorKind{0} && ErrorKind::kInvalidArgument == ErrorKind{1} &&
              ErrorKind::kCorrupt == ErrorKind{2} && ErrorKind::kUnsupported == ErrorKind{3} &&
              ErrorKind::kModelMismatch == ErrorKind{4} && ErrorKind::kInterrupted == ErrorKind{5});
static_assert(noexcept(std::declval<const kvtrie::Error&>().kind()));
static_assert(std::is_copy_assignable_v<kvtrie::Model>);

void check(bool holds, Where where = Where::current()) {
  if (holds) return;
  std::cerr << "The check on line " << where.line() << " failed.\n";
  std::exit(1);
}

void check_throws(ErrorKind kind, const std::function<void()>& work,
                  Where where = Where::current()) {
  try {
    work();
  } catch (const kvtrie::Error& error) {
    return check(error.kind() == kind && *error.what() != '\0', where);
  }
  check(false, where);
}

std::string content_of(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

void check_defaults() {
  const kvtrie::Entry entry;
  check(!entry.tokens && entry.source_bytes == 0);
  const kvtrie::NewEntry new_entry;
  check(!new_entry.tokens && !new_entry.continues_lossy);
  const kvtrie::AddOptions options;
  check(!options.model && !options.replace && options.codec == "exact" &&
        options.quality == "high" && options.level == 6 && options.profile.empty());
  const kvtrie::Selection selection;
  check(!selection.layers && selection.first_position == 0 && selection.end_position == UINT32_MAX);
  check(kvtrie::Added().shared_tokens == 0 && kvtrie::Layer().index == 0);
  check(kvtrie::Prefix().tokens == 0 && !kvtrie::Prefix().is_lossy);
  check(kvtrie::Matrix().heads == 0 && kvtrie::Matrix().channels == 0);
  check(kvtrie::RangeReader().size_bytes == 0);
  check(kvtrie::StoreOptions().threads == 0 && !kvtrie::StoreOptions().on_progress);
}

// A program may initialise a struct by position, so fields keep their order.
void check_field_order() {
  const kvtrie::Entry entry{"name", "format", "codec", 1, 2, "model", "print", {{"a", "b"}}};
  check(entry.name == "name" && entry.format == "format" && entry.codec == "codec" &&
        entry.tokens == 1U && entry.source_bytes == 2 && entry.model_name == "model" &&
        entry.model_fingerprint == "print" && entry.labels.at("a") == "b");
  const kvtrie::NewEntry new_entry{"name", "path", {{}, {}}, Tokens{1}, {{"a", "b"}}, true};
  check(new_entry.name == "name" && new_entry.path == "path" && new_entry.pieces.size() == 2 &&
        new_entry.tokens == Tokens{1} && new_entry.labels.size() == 1 && new_entry.continues_lossy);
  const kvtrie::AddOptions options{std::nullopt, true, "lossy", "low", 3, "profile"};
  check(options.replace && options.codec == "lossy" && options.quality == "low" &&
        options.level == 3 && options.profile == "profile");
  const kvtrie::Added added{entry, 3, "warning"};
  check(added.entry.name == "name" && added.shared_tokens == 3 && added.warning == "warning");
  const kvtrie::Prefix prefix{"name", 4, true};
  check(prefix.name == "name" && prefix.tokens == 4 && prefix.is_lossy);
  const kvtrie::Selection selection{std::vector<uint32_t>{1}, 2, 3};
  check(selection.layers && selection.first_position == 2 && selection.end_position == 3);
  const kvtrie::Matrix matrix{"f16", 1, 2, std::span<std::byte>()};
  check(matrix.dtype == "f16" && matrix.heads == 1 && matrix.channels == 2);
  const kvtrie::Layer layer{1, {2, 3}, matrix, {}};
  check(layer.index == 1 && layer.positions == Tokens{2, 3} && layer.keys.heads == 1);
  const kvtrie::Rows rows{{layer}, "warning", std::make_shared<int>()};
  check(rows.layers.size() == 1 && rows.warning == "warning" && rows.storage != nullptr);
  const kvtrie::RangeReader reader{"name", 1, [](uint64_t, std::span<std::byte>) {}};
  check(reader.name == "name" && reader.size_bytes == 1 && reader.read != nullptr);
  const kvtrie::StoreOptions store_options{1, [] {}};
  check(store_options.threads == 1 && store_options.on_progress != nullptr);
}

// Adds the slot twice: as "a" from its path, and as "b" from its bytes.
void check_adding(kvtrie::Store& store, const kvtrie::Model& model, const fs::path& slot) {
  const std::string content = content_of(slot);
  const std::span<const std::byte> bytes = std::as_bytes(std::span(content));
  const std::vector<kvtrie::NewEntry> entries{
      {.name = "a", .path = slot, .labels = {{"who", "me"}}},
      {.name = "b", .pieces = {bytes.first(100), bytes.subspan(100)}, .continues_lossy = true}};
  const std::vector<kvtrie::Added> added = store.add(
      entries, {.model = model, .replace = true, .codec = "exact", .quality = "high", .level = 2});
  check(added.size() == 2 && added[0].shared_tokens == 0 && added[1].entry.name == "b" &&
        added[1].shared_tokens > 0 && added[1].warning.empty());

  const std::vector<kvtrie::Entry> listed = store.list();
  check(listed.size() == 2 && listed[1].name == "b" && !store.find("missing"));
  const std::optional<kvtrie::Entry> entry = store.find("a");
  check(entry && entry->name == "a" && entry->format == "ggsq" && entry->codec == "exact" &&
        entry->tokens == store.tokens("a").size() && entry->source_bytes == content.size() &&
        entry->model_name == model.name() && entry->model_fingerprint == model.fingerprint() &&
        entry->labels == Labels{{"who", "me"}});

  check_throws(ErrorKind::kIo, [&] { store.add(entries, {.profile = "missing.kvp"}); });
  check_throws(ErrorKind::kInvalidArgument, [&] { store.add(entries, {.codec = "unknown"}); });
  check_throws(ErrorKind::kInvalidArgument,
               [&] { store.add(entries, {.codec = "lossy", .quality = "unknown"}); });
}

void check_reading(kvtrie::Store& store, const kvtrie::Model& model, const fs::path& slot) {
  const Tokens tokens = store.tokens("a", model);
  Tokens prompt(tokens.begin(), tokens.begin() + 20);
  prompt.push_back(tokens[20] + 1);
  const std::optional<kvtrie::Prefix> prefix = store.longest_prefix(prompt, model, true);
  check(prefix && prefix->name == "a" && prefix->tokens == 20 && !prefix->is_lossy);
  check(!store.longest_prefix(prompt, std::nullopt));

  const kvtrie::Rows all = store.read("a");
  check(all.layers.size() == 2 && all.layers[1].positions.size() == tokens.size());
  const kvtrie::Rows rows = store.read(
      "a", {.layers = std::vector<uint32_t>{1}, .first_position = 2, .end_position = 5}, model);
  check(rows.layers.size() == 1 && rows.warning.empty() && rows.storage != nullptr);
  const kvtrie::Layer& layer = rows.layers[0];
  check(layer.index == 1 && layer.positions == Tokens{2, 3, 4});
  for (const kvtrie::Matrix& matrix : {layer.keys, layer.values}) {
    check(matrix.dtype == "f16" && matrix.heads == 2 && matrix.channels == 64 &&
          matrix.bytes.size() == sizeof(uint16_t) * 2 * 3 * 64);
  }

  store.unpack("a", "a.out");
  store.unpack("b", "b.out", model);
  check(content_of("a.out") == content_of(slot) && content_of("b.out") == content_of(slot));
  check(store.verify().empty());

  const kvtrie::Model other = kvtrie::Model::with_id(std::string_view("id"), "other");
  check(other.name() == "other" && other.fingerprint() != model.fingerprint());
  check_throws(ErrorKind::kModelMismatch, [&] { store.tokens("a", other); });
  check_throws(ErrorKind::kInvalidArgument, [&] { store.read("missing"); });
}

void check_range_reader(const fs::path& archive) {
  const std::string content = content_of(archive);
  const kvtrie::RangeReader reader{
      .name = "remote",
      .size_bytes = content.size(),
      .read = [&](uint64_t offset, std::span<std::byte> bytes) {
        std::ranges::copy(std::as_bytes(std::span(content)).subspan(offset, bytes.size()),
                          bytes.begin());
      }};
  check(kvtrie::Store(reader).list().size() == 2);
  kvtrie::Store store(reader, {.threads = 2});
  check(store.verify().empty());
  check_throws(ErrorKind::kUnsupported, [&] { store.remove(std::vector<std::string>{"a"}); });
}

void check_interruption(const fs::path& archive) {
  kvtrie::Store store(
      archive, {.on_progress = [] { throw kvtrie::Error(ErrorKind::kInterrupted, "stopped"); }});
  check_throws(ErrorKind::kInterrupted, [&] { store.unpack("a", "stopped.out"); });
}

void check_removal(const fs::path& archive, const fs::path& slot) {
  kvtrie::Store store(archive);
  store.remove(std::vector<std::string>{"a", "b"});
  check(store.list().empty());
  const std::vector<kvtrie::NewEntry> entries{{.name = "c", .path = slot}};
  check(store.add(entries).at(0).entry.model_fingerprint.empty());
}

}  // namespace

int main(int argc, char** argv) try {
  check(argc == 3);
  const fs::path archive = "x.kvt";
  const fs::path slot = argv[2];
  const kvtrie::Model model = kvtrie::Model::of(argv[1]);
  check_defaults();
  check_field_order();
  std::atomic<int> progress_calls = 0;
  kvtrie::Store store(archive, {.threads = 1, .on_progress = [&] { ++progress_calls; }});
  check_adding(store, model, slot);
  check_reading(store, model, slot);
  check(progress_calls > 0);
  check_range_reader(archive);
  check_interruption(archive);
  check_removal(archive, slot);
  check_throws(ErrorKind::kCorrupt, [&] { kvtrie::Store(slot).list(); });
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
