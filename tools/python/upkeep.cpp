// The bindings of the methods that work on a whole archive, and of labelling and converting. Each
// returns the fields of a dataclass in _reports.py.

#include "tools/python/bindings.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;
using std::optional;
using NameList = std::vector<nb::bytes>;

nb::list verify(Store& store, const optional<Model>& model) {
  auto& state = Inside::of(store);
  return texts(unlocked([&] {
    return state.call([&] {
      state.use(model);
      return state.damaged_sessions();
    });
  }));
}

nb::tuple check(Store& store, const NameList& names, const optional<Model>& model, bool quick) {
  const CheckOptions options{.names = bytes(names), .model = model, .quick = quick};
  const Checked checked = unlocked([&] { return store.check(options); });
  nb::dict damaged;
  for (const auto& [name, cause] : checked.damaged) damaged[text(name)] = text(cause);
  return nb::make_tuple(checked.ok, damaged, texts(checked.without_model), checked.index_damaged,
                        checked.records_lost);
}

nb::tuple inspect(Store& store) {
  const Inventory inventory = unlocked([&] { return store.inspect(); });
  nb::list sessions;
  for (const EntryDetails& one : inventory.sessions) {
    sessions.append(fields_of(one.entry) + nb::make_tuple(one.origin, one.max_kl, one.stored_bytes,
                                                          one.own_bytes, one.modified_ns,
                                                          one.stored_s, one.last_used_s, one.uses));
  }
  return nb::make_tuple(sessions, texts(inventory.damaged), inventory.archive_bytes,
                        inventory.source_bytes, inventory.reclaimable_bytes, inventory.bytes);
}

nb::list label(Store& store, const NameList& names, const optional<Model>& model,
               const Labels& labels, const optional<std::string>& origin, optional<bool> rotated,
               uint32_t kv_heads) {
  const LabelOptions options{
      .model = model, .labels = labels, .origin = origin, .rotated = rotated, .kv_heads = kv_heads};
  nb::list entries;
  for (const Entry& entry :
       unlocked([&, keys = bytes(names)] { return store.label(keys, options); }))
    entries.append(fields_of(entry));
  return entries;
}

nb::tuple compact(Store& store, const NameList& names, optional<uint64_t> max_bytes,
                  const NameList& pins, bool dry_run, const optional<std::string>& codec,
                  const optional<std::string>& quality, optional<int> level,
                  const optional<fs::path>& profile, const optional<Model>& model, bool in_place) {
  const CompactOptions options{.max_bytes = max_bytes,
                               .pins = bytes(pins),
                               .dry_run = dry_run,
                               .codec = codec,
                               .quality = quality,
                               .level = level,
                               .profile = profile.value_or(""),
                               .names = bytes(names),
                               .model = model,
                               .in_place = in_place};
  const Compacted done = unlocked([&] { return store.compact(options); });
  return nb::make_tuple(texts(done.evicted), texts(done.reduced), done.sessions_kept,
                        done.bytes_before, done.archive_bytes);
}

// `force` stands for whichever of `overwrite` and `replace` the method takes.
template <Copied (Store::*kMethod)(const fs::path&, const CopyOptions&)>
nb::tuple copy(Store& store, const fs::path& path, const NameList& names,
               const optional<Model>& model, bool force) {
  const CopyOptions options{
      .names = bytes(names), .model = model, .overwrite = force, .replace = force};
  const Copied done = unlocked([&] { return (store.*kMethod)(path, options); });
  return nb::make_tuple(texts(done.names), texts(done.lost), done.archive_bytes, done.bytes_added);
}

void convert(Store& store, const nb::bytes& name, const fs::path& path,
             const optional<std::string>& format, optional<uint32_t> prefix,
             optional<uint32_t> streams, optional<bool> transpose_v, const optional<fs::path>& like,
             const optional<Model>& model, optional<bool> rotated, uint32_t kv_heads) {
  const ConvertOptions options{.format = format,
                               .prefix = prefix,
                               .streams = streams,
                               .transpose_v = transpose_v,
                               .like = like.value_or(""),
                               .model = model,
                               .rotated = rotated,
                               .kv_heads = kv_heads};
  unlocked([&, key = bytes(name)] { store.convert(key, path, options); });
}

fs::path local_path(Store& store) {
  const Repository& repository = Inside::of(store).repository;
  repository.require_writable();
  return repository.path();
}

}  // namespace

void bind_upkeep(nb::class_<Store>& store) {
  const auto given = nb::arg();
  const auto or_none = nb::arg().none();
  store.def("verify", verify, or_none)
      .def("check", check, given, or_none, given)
      .def("inspect", inspect)
      .def("local_path", local_path)
      .def("label", label, given, or_none, given, or_none, or_none, given)
      .def("compact", compact, given, or_none, given, given, or_none, or_none, or_none, or_none,
           or_none, given)
      .def("copy", copy<&Store::copy>, given, given, or_none, given)
      .def("copy_into", copy<&Store::copy_into>, given, given, or_none, given)
      .def("repair", copy<&Store::repair>, given, given, or_none, given)
      .def("convert", convert, given, given, or_none, or_none, or_none, or_none, or_none, or_none,
           or_none, given);
}

}  // namespace kvtrie
