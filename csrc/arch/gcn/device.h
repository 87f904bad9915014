// Device-side primitives on gfx906 and its descendants, AMD's and Hygon's.
#pragma once

#ifdef __HIP__

#include <hip/hip_runtime.h>

#include "arch/types.h"

#define LT_DEVICE __device__ __forceinline__
// HIP's second bound counts the waves on each of a compute unit's four SIMDs.
#define LT_KERNEL_RESIDENT(threads, blocks) \
  __global__ __launch_bounds__(threads, ((threads) * (blocks) + 255) / 256)
#define LT_KERNEL(threads) LT_KERNEL_RESIDENT(threads, 1)
#define LT_UNROLL _Pragma("unroll")
#define LT_UNROLL_BY_8 _Pragma("unroll 8")
// Unlike LT_UNROLL, whatever the size of the code.
#define LT_UNROLL_BY(count) _Pragma(LT_TEXT(unroll count))
#define LT_TEXT(tokens) #tokens
#define LT_NO_UNROLL _Pragma("unroll 1")

namespace longtail::arch {

constexpr int kWarpSize = 64;

namespace detail {

using HalfPair = _Float16 __attribute__((ext_vector_type(2)));

// A struct would be moved field by field; this moves in one instruction.
template <size_t bytes>
struct BitsOf {
  using Type = uint32_t __attribute__((ext_vector_type(bytes / 4), may_alias));
};
template <>
struct BitsOf<2> {
  using Type = uint16_t __attribute__((may_alias));
};
template <>
struct BitsOf<1> {
  using Type = uint8_t;
};
template <class T>
using Bits = typename BitsOf<sizeof(T)>::Type;

// Through a plain pointer the compiler may use flat loads, which also wait for the LDS.
template <class T>
using GlobalBits = Bits<T> __attribute__((address_space(1)));

static __device__ Half8 zeros;

// Data-parallel primitives: another lane's register as an operand, within 16 lanes.
constexpr int kSwapNeighbours = 0xb1, kSwapPairs = 0x4e, kMirrorFour = 0x1b;
constexpr int kMirrorEight = 0x141, kRotateByEight = 0x128;

template <int pattern>
LT_DEVICE int from_lane(int value) {
  return __builtin_amdgcn_update_dpp(0, value, pattern, 0xf, 0xf, true);
}

LT_DEVICE int shuffle_xor(int value, int lane_mask) {
  constexpr int kSwapSixteens = 16 << 10 | 0x1f;
  switch (lane_mask) {
    case 1: return from_lane<kSwapNeighbours>(value);
    case 2: return from_lane<kSwapPairs>(value);
    case 4: return from_lane<kMirrorEight>(from_lane<kMirrorFour>(value));
    case 8: return from_lane<kRotateByEight>(value);
    case 16: return __builtin_amdgcn_ds_swizzle(value, kSwapSixteens);
    default: return __builtin_amdgcn_ds_bpermute(4 * (threadIdx.x % kWarpSize ^ lane_mask), value);
  }
}

}  // namespace detail

LT_DEVICE int thread_index() { return threadIdx.x; }

LT_DEVICE Index3 block_index() {
  return {int(blockIdx.x), int(blockIdx.y), int(blockIdx.z)};
}

LT_DEVICE void block_barrier() { __syncthreads(); }

// The compiler moves no instruction across this, so loads stay ahead of their use.
LT_DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// Starts loads that are used a while later. If they are not `wanted`, all their
// lanes are inactive. After a branch the compiler would copy their registers.
template <class Fetch>
LT_DEVICE void fetch_ahead(bool /*wanted*/, Fetch fetch) {
  keep_order();
  fetch();
  keep_order();
}

template <class Layout>
LT_DEVICE Layout& shared_memory() {
  extern __shared__ Half8 dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

template <class T>
LT_DEVICE T load_shared(const T* address) {
  return __builtin_bit_cast(T, *reinterpret_cast<const detail::Bits<T>*>(address));
}

template <class T>
LT_DEVICE void store_shared(T* address, T value) {
  *reinterpret_cast<detail::Bits<T>*>(address) = __builtin_bit_cast(detail::Bits<T>, value);
}

// An inactive lane gets zero, and touches none of the caller's memory. It reads
// zeros instead: after a branch round a load, a wave must wait for all its loads.
template <class T>
LT_DEVICE T load_global(const T* address, bool active = true) {
  const void* source = active ? static_cast<const void*>(address) : &detail::zeros;
  const detail::Bits<T> bits = *(const detail::GlobalBits<T>*)source;
  return __builtin_bit_cast(T, bits);
}

// For memory that no thread of the launch writes. If all lanes want one address, this
// is a scalar load, and waiting for it is no wait for the other loads in flight.
LT_DEVICE int32_t load_constant(const int32_t* address, bool active) {
  const void* source = active ? static_cast<const void*>(address) : &detail::zeros;
  return *(const int32_t __attribute__((address_space(4)))*)source;
}

template <class T>
LT_DEVICE void store_global(T* address, T value, bool active = true) {
  if (active) *(detail::GlobalBits<T>*)address = __builtin_bit_cast(detail::Bits<T>, value);
}

template <class T>
LT_DEVICE T shuffle_xor(T value, int lane_mask) {
  return __builtin_bit_cast(T, detail::shuffle_xor(__builtin_bit_cast(int, value), lane_mask));
}

// sum + a[0] * b[0] + a[1] * b[1], in fp32: v_dot2_f32_f16.
LT_DEVICE float dot_halves(Half2 a, Half2 b, float sum) {
  return __builtin_amdgcn_fdot2(__builtin_bit_cast(detail::HalfPair, a),
                                __builtin_bit_cast(detail::HalfPair, b), sum, false);
}

LT_DEVICE Half2 pack_halves(float first, float second) {
  return __builtin_bit_cast(Half2, detail::HalfPair{_Float16(first), _Float16(second)});
}

LT_DEVICE float to_float(Half value) { return __builtin_bit_cast(_Float16, value); }

// a * b + c and a * b, on both halves, each rounded once.
LT_DEVICE Half2 fma_halves(Half2 a, Half2 b, Half2 c) {
  const auto pair = [](Half2 bits) { return __builtin_bit_cast(detail::HalfPair, bits); };
  return __builtin_bit_cast(Half2, __builtin_elementwise_fma(pair(a), pair(b), pair(c)));
}

LT_DEVICE Half2 multiply_halves(Half2 a, Half2 b) {
  return __builtin_bit_cast(
      Half2, __builtin_bit_cast(detail::HalfPair, a) * __builtin_bit_cast(detail::HalfPair, b));
}

// Each nibble of `selector` picks a result byte from a's four, then b's.
LT_DEVICE uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
  const uint32_t by_bytes = (selector & 0x7) | (selector & 0x70) << 4 | (selector & 0x700) << 8 |
                            (selector & 0x7000) << 12;
  return __builtin_amdgcn_perm(b, a, by_bytes);
}

// (value & mask) | bits. Given two constants, the compiler would take two instructions.
LT_DEVICE uint32_t mask_and_set(uint32_t value, uint32_t mask, uint32_t bits) {
#ifdef LONGTAIL_MATRIX_BUILTIN
  // The compiler adds no wait states round assembly, so this only hides the constants.
  asm("" : "+s"(mask));
  asm("" : "+v"(bits));
  return (value & mask) | bits;
#else
  uint32_t result;
  asm("v_and_or_b32 %0, %1, %2, %3" : "=v"(result) : "v"(value), "s"(mask), "v"(bits));
  return result;
#endif
}

LT_DEVICE uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }

LT_DEVICE float float_from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

LT_DEVICE float fast_exp2(float exponent) { return __builtin_amdgcn_exp2f(exponent); }

LT_DEVICE float fast_reciprocal(float value) { return __builtin_amdgcn_rcpf(value); }

}  // namespace longtail::arch

#endif  // __HIP__
