#include <nanobind/nanobind.h>

namespace packweight {
void bind_nearest(nanobind::module_&) {}
}  // namespace packweight
