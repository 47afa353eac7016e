#include <nanobind/nanobind.h>

#include "threads.h"

namespace packweight {
void bind_blocks(nanobind::module_& module);
void bind_nearest(nanobind::module_& module);
}  // namespace packweight

NB_MODULE(_encoders, module) {
  nanobind::set_leak_warnings(false);  // grids are cached until exit
  module.def("share_threads", &packweight::share_threads);
  packweight::bind_blocks(module);
  packweight::bind_nearest(module);
}
