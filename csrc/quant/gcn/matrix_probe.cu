// What arch/gcn/matrix.cmake compiles. It is a whole kernel, since a compiler may know a
// builtin and still fail to place its instruction.
#include "quant/gcn/matrix_tilings.h"

namespace longtail::quant {

Variant probed_variant() { return kTiled<Int4, Matrix16, LONGTAIL_PROBED_ACTIVATIONS>; }

}  // namespace longtail::quant
