#include <chrono>

#include "tools/python/bindings.h"
#include "tools/python/remedies.h"

namespace kvtrie {
namespace {

// An array over memory that `owner` keeps alive.
template <class Element>
nb::object array_of(std::span<Element> values, std::shared_ptr<void> owner) {
  const nb::capsule keeper(new std::shared_ptr<void>(std::move(owner)), [](void* kept) noexcept {
    delete static_cast<std::shared_ptr<void>*>(kept);
  });
  return nb::cast(nb::ndarray<nb::numpy, Element>(values.data(), {values.size()}, keeper));
}

nb::object array_of(std::vector<int32_t> values) {
  const auto owner = std::make_shared<std::vector<int32_t>>(std::move(values));
  return array_of(std::span(*owner), owner);
}

void raise_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object type =
        nb::module_::import_("kvtrie._errors").attr("BY_KIND")[static_cast<size_t>(error.kind())];
    const std::string message = explain(error, python_remedy);
    const nb::object line =
        nb::steal(PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "backslashreplace"));
    PyErr_SetObject(type.ptr(), line.ptr());
  }
}

// The package keeps `fetch` alive for as long as the store.
void open_remote(Store* store, const std::string& name, uint64_t size_bytes, nb::handle fetch,
                 size_t threads) {
  const auto read = [fetch, name](uint64_t offset, std::span<std::byte> into) {
    const nb::gil_scoped_acquire acquire;
    const auto got = nb::cast<nb::bytes>(fetch(offset, offset + into.size()));
    if (got.size() != into.size())
      fail(ErrorKind::kIo,
           "{} gave {} bytes for a range of {}; it has changed, or its server takes no ranges",
           name, got.size(), into.size());
    std::memcpy(into.data(), got.data(), into.size());
  };
  new (store) Store({.name = name, .size_bytes = size_bytes, .read = read},
                    {.threads = threads, .on_progress = check_signals});
  Inside::of(*store).wording = python_remedy;
}

using NewFields =
    std::tuple<nb::bytes, std::optional<std::filesystem::path>, std::vector<Vector<const uint8_t>>,
               std::optional<Vector<const int32_t>>, std::map<std::string, std::string>, bool>;

nb::list add(Store& store, const std::vector<NewFields>& fields, const std::optional<Model>& model,
             bool replace, const std::string& codec, const std::string& quality, int level,
             const std::optional<std::filesystem::path>& profile) {
  std::vector<NewEntry> entries;
  for (const auto& [name, path, pieces, tokens, labels, continues_lossy] : fields) {
    NewEntry& entry = entries.emplace_back(NewEntry{.name = bytes(name),
                                                    .path = path.value_or(""),
                                                    .labels = labels,
                                                    .continues_lossy = continues_lossy});
    for (const Vector<const uint8_t>& piece : pieces)
      entry.pieces.push_back(std::as_bytes(span_of(piece)));
    if (tokens) entry.tokens.emplace(tokens->data(), tokens->data() + tokens->size());
  }
  const AddOptions options{.model = model,
                           .replace = replace,
                           .codec = codec,
                           .quality = quality,
                           .level = level,
                           .profile = profile.value_or("")};
  nb::list results;
  for (const Added& added : unlocked([&] { return store.add(entries, options); }))
    results.append(
        nb::make_tuple(fields_of(added.entry), added.shared_tokens, text(added.warning)));
  return results;
}

nb::tuple read(Store& store, const nb::bytes& name,
               const std::optional<std::vector<uint32_t>>& layers, uint32_t first, uint32_t end,
               const std::optional<Model>& model) {
  Rows rows = unlocked([&, key = bytes(name)] {
    return store.read(key, {.layers = layers, .first_position = first, .end_position = end}, model);
  });
  const auto fields = [&](const Matrix& matrix) {
    const std::span values(reinterpret_cast<uint8_t*>(matrix.bytes.data()), matrix.bytes.size());
    return nb::make_tuple(array_of(values, rows.storage), matrix.dtype, matrix.heads,
                          matrix.channels);
  };
  nb::list list;
  for (Layer& layer : rows.layers)
    list.append(nb::make_tuple(layer.index, array_of(std::move(layer.positions)),
                               fields(layer.keys), fields(layer.values)));
  return nb::make_tuple(list, rows.warning);
}

nb::tuple read_states(Store& store, const nb::bytes& name, const std::optional<Model>& model) {
  States states = unlocked([&, key = bytes(name)] { return store.read_states(key, model); });
  nb::list tensors;
  for (StateTensor& tensor : states.tensors) {
    const auto owner = std::make_shared<std::vector<uint8_t>>(std::move(tensor.bytes));
    tensors.append(nb::make_tuple(text(tensor.name), text(tensor.dtype), tensor.shape,
                                  array_of(std::span(*owner), owner)));
  }
  nb::dict metadata;
  for (const auto& [key, value] : states.metadata) metadata[text(key)] = text(value);
  return nb::make_tuple(tensors, metadata);
}

nb::object prefix_fields(const std::optional<Prefix>& found) {
  return found ? nb::make_tuple(text(found->name), found->tokens, found->is_lossy) : nb::none();
}

void bind_store(nb::module_& module) {
  using MaybeModel = const std::optional<Model>&;
  nb::class_<Store> type(module, "Store");
  bind_upkeep(type);
  type.def("__init__",
           [](Store* store, const std::filesystem::path& path, size_t threads) {
             new (store) Store(path, {.threads = threads, .on_progress = check_signals});
             Inside::of(*store).wording = python_remedy;
           })
      .def("__init__", open_remote, nb::keep_alive<1, 4>())
      .def("list",
           [](Store& store) {
             nb::list entries;
             for (const Entry& entry : unlocked([&] { return store.list(); }))
               entries.append(fields_of(entry));
             return entries;
           })
      .def("find",
           [](Store& store, const nb::bytes& name) -> nb::object {
             const std::optional<Entry> entry =
                 unlocked([&, key = bytes(name)] { return store.find(key); });
             return entry ? fields_of(*entry) : nb::none();
           })
      .def("add", add, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none())
      .def("remove",
           [](Store& store, const std::vector<nb::bytes>& names) {
             unlocked([&, keys = bytes(names)] { store.remove(keys); });
           })
      .def(
          "longest_prefix",
          [](Store& store, const Vector<const int32_t>& tokens, MaybeModel model,
             bool exact_only) -> nb::object {
            return prefix_fields(
                unlocked([&] { return store.longest_prefix(span_of(tokens), model, exact_only); }));
          },
          nb::arg(), nb::arg().none(), nb::arg())
      .def(
          "find_prefix",
          [](Store& store, const Vector<const int32_t>& tokens, MaybeModel model, uint8_t trust) {
            return prefix_fields(
                unlocked([&] { return store.find_prefix(span_of(tokens), model, Trust{trust}); }));
          },
          nb::arg(), nb::arg().none(), nb::arg())
      .def("note_use",
           [](Store& store, const nb::bytes& name) {
             unlocked([&, key = bytes(name)] { store.note_use(key); });
           })
      .def(
          "tokens",
          [](Store& store, const nb::bytes& name, MaybeModel model) {
            return array_of(unlocked([&, key = bytes(name)] { return store.tokens(key, model); }));
          },
          nb::arg(), nb::arg().none())
      .def("read", read, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg().none())
      .def("read_states", read_states, nb::arg(), nb::arg().none())
      .def(
          "unpack",
          [](Store& store, const nb::bytes& name, const std::filesystem::path& path,
             MaybeModel model) {
            unlocked([&, key = bytes(name)] { store.unpack(key, path, model); });
          },
          nb::arg(), nb::arg(), nb::arg().none())
      .def("take_warnings",
           [](Store& store) { return texts(unlocked([&] { return store.take_warnings(); })); });
}

}  // namespace

nb::object text(const std::string& bytes) {
  return nb::steal(PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "surrogateescape"));
}

std::string bytes(const nb::bytes& object) { return {object.c_str(), object.size()}; }

nb::tuple fields_of(const Entry& entry) {
  nb::dict labels;
  for (const auto& [key, value] : entry.labels) labels[text(key)] = text(value);
  return nb::make_tuple(text(entry.name), text(entry.format), entry.codec, entry.tokens,
                        entry.source_bytes, text(entry.model_name), entry.model_fingerprint,
                        labels);
}

nb::list texts(const std::vector<std::string>& all) {
  nb::list list;
  for (const std::string& one : all) list.append(text(one));
  return list;
}

std::vector<std::string> bytes(const std::vector<nb::bytes>& objects) {
  std::vector<std::string> all;
  all.reserve(objects.size());
  for (const nb::bytes& object : objects) all.push_back(bytes(object));
  return all;
}

void check_signals() {
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point last = Clock::now();
  if (Clock::now() < last + std::chrono::milliseconds(100)) return;
  last = Clock::now();
  const nb::gil_scoped_acquire acquire;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace kvtrie

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace kvtrie;
  nb::register_exception_translator(raise_error);
  module.attr("version") = KVTRIE_VERSION;
  nb::class_<Model>(module, "Model")
      .def_static("of", &Model::of, Unlocked())
      .def_static("with_id", [](const std::string& id,
                                const std::string& name) { return Model::with_id(id, name); })
      .def_prop_ro("fingerprint", &Model::fingerprint)
      .def_prop_ro("name", [](const Model& model) { return text(model.name()); });
  module.def(
      "digest", [](const Vector<const uint8_t>& data) { return to_hex(digest_of(span_of(data))); },
      Unlocked());
  bind_store(module);
  bind_training(module);
  bind_chunk_codec(module);
}
