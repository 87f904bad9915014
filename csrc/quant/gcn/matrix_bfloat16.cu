#include "quant/gcn/matrix_tilings.h"

namespace longtail::quant {

std::vector<Variant> bfloat16_matrix_variants(Format format) {
  return compiled_matrix_variants<Bfloat16>(format);
}

}  // namespace longtail::quant
