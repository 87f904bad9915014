// The matrix instruction, by whichever builtin matrix.cmake found that the compiler has.
// These are builtins and not assembly, so that the compiler adds the wait states.
#pragma once

#include <type_traits>

#include "arch/gcn/device.h"
#include "arch/mma16.h"

#define LT_BUILTIN_MFMA 1         // AMD's
#define LT_BUILTIN_HCU_LIT_LTS 2  // Hygon's for gfx938
#define LT_BUILTIN_HCU 3          // Hygon's for gfx928 and gfx936
#define LT_BUILTIN_MMAC 4         // the same, in older releases of DTK

namespace longtail::arch {

LT_ANYWHERE constexpr mma16::Instruction matrix_instruction() {
  return LONGTAIL_MATRIX_BUILTIN == LT_BUILTIN_MFMA ? mma16::Instruction::kMfma
                                                    : mma16::Instruction::kMmac;
}

// For launch bounds. Without flags of its own, Hygon's compiler is reported to count 256
// registers for a SIMD that has 512 or more. Asked for two waves, it would spill.
constexpr int kMatrixWavesPerSimd = LONGTAIL_MATRIX_BUILTIN == LT_BUILTIN_MFMA ? 2 : 1;

namespace detail {

using FourHalves = _Float16 __attribute__((ext_vector_type(4)));
using FourShorts = short __attribute__((ext_vector_type(4)));
using FourFloats = float __attribute__((ext_vector_type(4)));

// Both are templates, so that the builtin of the one that is not used need not exist.
template <class Operand>
LT_DEVICE FourFloats multiply_float16(Operand a, Operand b, FourFloats c) {
#if LONGTAIL_MATRIX_BUILTIN == LT_BUILTIN_MFMA
  return __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, 0, 0, 0);
#elif LONGTAIL_MATRIX_BUILTIN == LT_BUILTIN_HCU_LIT_LTS
  return __builtin_hcu_mmac_f32_16x16x16_f16_lit_lts(a, b, c, false, false);
#elif LONGTAIL_MATRIX_BUILTIN == LT_BUILTIN_HCU
  return __builtin_hcu_mmac_f32_16x16x16_f16(a, b, c);
#elif LONGTAIL_MATRIX_BUILTIN == LT_BUILTIN_MMAC
  return __builtin_amdgcn_mmac_f32_16x16x16f16(a, b, c);
#else
#error "LONGTAIL_MATRIX_BUILTIN names no builtin"
#endif
}

template <class Operand>
LT_DEVICE FourFloats multiply_bfloat16(Operand a, Operand b, FourFloats c) {
#if LONGTAIL_MATRIX_BUILTIN == LT_BUILTIN_MFMA && defined(__gfx908__)
  // Its instruction takes half the inner size. A and B agree on which half.
  c = __builtin_amdgcn_mfma_f32_16x16x8bf16(a.lo, b.lo, c, 0, 0, 0);
  return __builtin_amdgcn_mfma_f32_16x16x8bf16(a.hi, b.hi, c, 0, 0, 0);
#elif LONGTAIL_MATRIX_BUILTIN == LT_BUILTIN_MFMA
  return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, 0, 0, 0);
#elif LONGTAIL_MATRIX_BUILTIN == LT_BUILTIN_HCU_LIT_LTS
  return __builtin_hcu_mmac_f32_16x16x16_bf16_lit_lts(a, b, c, false, false);
#elif LONGTAIL_MATRIX_BUILTIN == LT_BUILTIN_HCU
  return __builtin_hcu_mmac_f32_16x16x16_bf16(a, b, c);
#else
  return __builtin_amdgcn_mmac_f32_16x16x16bf16(a, b, c);
#endif
}

}  // namespace detail

template <bool is_bfloat16>
LT_DEVICE void multiply_matrices(float (&c)[mma16::kSumsPerLane], Half4 a, Half4 b) {
  using Operand = std::conditional_t<is_bfloat16, detail::FourShorts, detail::FourHalves>;
  const Operand left = __builtin_bit_cast(Operand, a), right = __builtin_bit_cast(Operand, b);
  detail::FourFloats sums{c[0], c[1], c[2], c[3]};
  if constexpr (is_bfloat16) {
    sums = detail::multiply_bfloat16(left, right, sums);
  } else {
    sums = detail::multiply_float16(left, right, sums);
  }
  LT_UNROLL
  for (int element = 0; element < mma16::kSumsPerLane; ++element) c[element] = sums[element];
}

}  // namespace longtail::arch
