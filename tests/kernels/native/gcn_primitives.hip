// One kernel for each primitive whose encoding could be wrong, and kernels with flaws.
#include "arch/arch.h"

using namespace longtail;

#define SHUFFLE(mask) \
  extern "C" LT_KERNEL(64) void shuffle_##mask(int* data) { \
    data[threadIdx.x] = arch::shuffle_xor(data[threadIdx.x], mask); \
  }
SHUFFLE(1) SHUFFLE(2) SHUFFLE(4) SHUFFLE(8) SHUFFLE(16)

// The compiler works these out by its own model of v_perm_b32.
#define PERMUTE(selector) \
  extern "C" LT_KERNEL(64) void permute_##selector(uint32_t* data) { \
    *data = arch::permute_bytes(0x13121110, 0x17161514, 0x##selector); \
  }
PERMUTE(5410) PERMUTE(7632) PERMUTE(1404)

extern "C" LT_KERNEL(64) void prefill_attention(float* data, int count) {
  for (int i = 0; i < count; ++i) data[i] *= 2;
}

extern "C" LT_KERNEL(64) void decode_attention(int* data, int count) {
  using Pair = short __attribute__((ext_vector_type(2)));
  int sum = 0;
  for (int i = 0; i < count; ++i) {
    const Pair pair = __builtin_bit_cast(Pair, data[i * 64 + threadIdx.x]);
    sum = __builtin_amdgcn_sdot2(pair, pair, sum, false);
  }
  data[threadIdx.x] = sum;
}

extern "C" LT_KERNEL(64) void write_kv_cache(int* data) {
  int table[1024];
  for (int i = 0; i < data[0]; ++i) table[data[i]] = i;
  data[0] = table[data[1]];
}

extern "C" __global__ void sort_routes(int* data) { data[threadIdx.x] = 0; }

extern "C" LT_KERNEL(64) void decode_merge_splits(int** data) { *data[threadIdx.x] = 0; }

extern "C" LT_KERNEL(64) void weight_only_matmul_Matrix16(int* data) { data[threadIdx.x] = 0; }
