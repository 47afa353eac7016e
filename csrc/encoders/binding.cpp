#include <nanobind/nanobind.h>

#include "threads.h"

namespace packweight {
void bind_nearest(nanobind::module_& module);
}

NB_MODULE(_encoders, module) {
  module.def("share_threads", &packweight::share_threads);
  packweight::bind_nearest(module);
}
