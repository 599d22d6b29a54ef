#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "tools/api/states.h"

namespace kvtrie {

// The module `kvtrie._native`. Only the package calls it, and _native.pyi lists what it has.

namespace nb = nanobind;

template <class Element>
using Vector = nb::ndarray<Element, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

template <class Element>
std::span<Element> span_of(const Vector<Element>& array) {
  return {array.data(), array.size()};
}

template <class Work>
auto unlocked(const Work& work) {
  const nb::gil_scoped_release release;
  return work();
}

// Names and labels are bytes, as file names are.
nb::object text(const std::string& bytes);
nb::list texts(const std::vector<std::string>& all);
std::string bytes(const nb::bytes& object);
std::vector<std::string> bytes(const std::vector<nb::bytes>& objects);
// Returns the fields of a kvtrie.Session.
nb::tuple fields_of(const Entry& entry);

// Lets Ctrl-C through, while the interpreter's lock is not held.
void check_signals();

void bind_upkeep(nb::class_<Store>& store);
void bind_training(nb::module_& module);
void bind_chunk_codec(nb::module_& module);

}  // namespace kvtrie
