// Evens out the releases of ROCm and DTK, ahead of each of upstream's device sources.
// Its functions are templates, so that they give way to a toolkit's or a source's own.
#pragma once

#include <hip/hip_runtime.h>

// rocPRIM uses placement new, which DTK 26.04 declares for the host alone.
template <class = void>
__device__ void* operator new(size_t, void* place) noexcept {
  return place;
}
template <class = void>
__device__ void operator delete(void*, void*) noexcept {}

// Upstream defines __syncwarp before HIP 7. DTK's HIP 6 has it already, and ROCm's does not.
#if HIP_VERSION_MAJOR < 7
#define __syncwarp longtail_syncwarp
template <class... Mask>
__device__ void longtail_syncwarp(Mask...) {
  // A wave runs in step, so only its memory accesses need ordering.
  __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
}
#endif

// DTK's compiler is a clang 17, which has only HIP's own name for a scoped atomic.
#ifndef __MEMORY_SCOPE_DEVICE
#define __MEMORY_SCOPE_DEVICE __HIP_MEMORY_SCOPE_AGENT
#define __scoped_atomic_load_n __hip_atomic_load
#endif
