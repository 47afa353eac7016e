// What the two halves of the module packweight._kernels share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "matrix.h"

namespace nb = nanobind;

namespace packweight {

using Address = uintptr_t;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

template <class Enum>
Enum named(nb::handle name, std::initializer_list<std::string_view> names) {
  const auto found = std::ranges::find(names, nb::cast<std::string_view>(name));
  if (found == names.end()) throw Refusal("unknown option " + nb::cast<std::string>(name));
  return Enum(found - names.begin());
}

void bind_engine(nb::module_& module);

}  // namespace packweight
