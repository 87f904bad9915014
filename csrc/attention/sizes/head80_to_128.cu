// On GCN these sizes share their decode kernels.
#include "attention/sizes/instantiate.h"

namespace longtail::attention {

#ifdef LONGTAIL_FAMILY_GCN
template std::vector<Variant> variants_at<80>(VariantKey);
#endif
template std::vector<Variant> variants_at<96>(VariantKey);
template std::vector<Variant> variants_at<128>(VariantKey);

}  // namespace longtail::attention
