// The arch layer's third inner product, for those GCN chips that have matrix cores:
// matrix_instruction() and multiply_matrices<is_bfloat16>(). All 64 lanes must take part.
#pragma once

#include "arch/arch.h"

#ifdef LONGTAIL_ARCH_HOST
#include "arch/host/matrix.h"
#else
#include "arch/gcn/matrix.h"
#endif
