#include "attention/sizes/instantiate.h"

namespace longtail::attention {

template std::vector<Variant> variants_at<64>(VariantKey);

}  // namespace longtail::attention
