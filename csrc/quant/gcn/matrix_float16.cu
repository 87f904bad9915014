#include "quant/gcn/matrix_tilings.h"

namespace longtail::quant {

std::vector<Variant> float16_matrix_variants(Format format) {
  return compiled_matrix_variants<Float16>(format);
}

}  // namespace longtail::quant
