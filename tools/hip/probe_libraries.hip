// Uses the parts of HIP's headers, hipCUB and torch that upstream's kernels do.
// cmake/hip.cmake builds it, with their flags, before any of them.
#include <hip/hip_bf16.h>
#include <hip/hip_fp16.h>
#include <hip/hip_fp8.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <hipcub/hipcub.hpp>

__global__ void probe(float* values, __half* halves, c10::BFloat16* others) {
  using Sort = hipcub::BlockRadixSort<float, 128, 2>;
  using Reduce = hipcub::BlockReduce<float, 128>;
  __shared__ Sort::TempStorage sort;
  __shared__ Reduce::TempStorage reduce;
  float own[] = {__half2float(halves[threadIdx.x]), others[threadIdx.x]};
  Sort(sort).SortBlockedToStriped(own);
  __syncwarp();
  *values = Reduce(reduce).Sum(__shfl_xor_sync(~0ull, own[0], 1));
}
