// The arch layer: all that a kernel may know of the machine that runs it.
// Every back end defines the same names in longtail::arch, and the inner product
// of its family: mma_m8n8k4 on Volta, dot_halves on GCN. The host has both.
#pragma once

#if defined(LONGTAIL_ARCH_SM70)
#include "arch/sm70/device.h"
#include "arch/sm70/stream.h"
#elif defined(LONGTAIL_ARCH_GCN)
#include "arch/gcn/device.h"
#include "arch/gcn/stream.h"
#elif defined(LONGTAIL_ARCH_HOST)
#include "arch/host/device.h"
#include "arch/host/stream.h"
#else
#error "Define LONGTAIL_ARCH_SM70, LONGTAIL_ARCH_GCN or LONGTAIL_ARCH_HOST"
#endif

#if defined(LONGTAIL_ARCH_GCN) || LONGTAIL_HOST_WARP_SIZE == 64
#define LONGTAIL_FAMILY_GCN
#endif

namespace longtail::arch {

// As vllm/longtail/hardware/table.toml names it.
#ifdef LONGTAIL_FAMILY_GCN
constexpr char kFamily[] = "gcn";
#else
constexpr char kFamily[] = "volta";
#endif

}  // namespace longtail::arch
