// What a build of the library says of itself.
#include <string>

#include "ops/device.h"

namespace longtail::ops {
namespace {

std::string kernel_family() { return arch::kFamily; }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(longtail, library) { library.def("kernel_family() -> str"); }

LONGTAIL_REGISTER_QUERIES(library) { library.impl("kernel_family", TORCH_BOX(&kernel_family)); }

}  // namespace longtail::ops
