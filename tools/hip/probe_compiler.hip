// Uses each builtin and instruction of the arch layer, and the parts of the HIP runtime
// and of the C++ library that our launchers do. tools/hip/probe.py builds it.
#include <span>

#include "arch/gcn/device.h"
#include "arch/gcn/stream.h"

#ifndef __GFX9__
#ifdef __HIP_DEVICE_COMPILE__
#error upstream takes a chip without __GFX9__ to have waves of 32
#endif
#endif

namespace longtail::arch {

LT_KERNEL(64) void probe(int32_t* words) {
  uint32_t bits = load_global(words + thread_index()) + load_constant(words, true);
  keep_order();
  bits = shuffle_xor(shuffle_xor(shuffle_xor(bits, 1), 16), 32);
  bits = mask_and_set(permute_bytes(bits, bits + 1, 0x7250), 0xf0f0, bits);
  const Half2 pair = pack_halves(fast_exp2(bits), fast_reciprocal(exp2f(bits)));
  const float sum = dot_halves(fma_halves(pair, pair, pair), pair, 0);
  block_barrier();
  store_global(words, int32_t(bits_of(sum)));
}

void launch_probe(std::span<int32_t> words) {
  const Stream stream(0, nullptr);
  stream.launch("probe", probe, {{stream.multiprocessors(), 1, 1}, 64, 0}, words.data());
}

}  // namespace longtail::arch
