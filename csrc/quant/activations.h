// The type of a product's inputs, bias and outputs. Both are held as Half.
#pragma once

#include <cmath>

#include "arch/arch.h"

namespace longtail::quant {

template <class Function>
LT_DEVICE Half8 for_each_pair(Half8 values, Function function) {
  return {{function(values.low.low), function(values.low.high)},
          {function(values.high.low), function(values.high.high)}};
}

LT_DEVICE float first_of(Half2 pair) { return arch::to_float(Half{uint16_t(pair)}); }
LT_DEVICE float second_of(Half2 pair) { return arch::to_float(Half{uint16_t(pair >> 16)}); }

// Each gives scaled<is_exact>(codes in fp16, their fp16 scale in both halves): the
// weights in its own type, rounded once. `is_exact` promises that none needs rounding.

struct Float16 {
  static constexpr bool kIsBfloat16 = false;

  LT_DEVICE static float to_float(Half value) { return arch::to_float(value); }
  LT_DEVICE static Half2 pack(float first, float second) { return arch::pack_halves(first, second); }

  template <bool is_exact>
  LT_DEVICE static Half8 scaled(Half8 codes, Half2 scale) {
    return for_each_pair(codes, [&](Half2 pair) { return arch::multiply_halves(pair, scale); });
  }
};

// In software: these chips have no arithmetic on it outside their matrix cores.
struct Bfloat16 {
  static constexpr bool kIsBfloat16 = true;

  LT_DEVICE static float to_float(Half value) {
    return arch::float_from_bits(uint32_t(value.bits) << 16);
  }

  // Ties go to even.
  LT_DEVICE static Half2 pack(float first, float second) {
    const auto rounded = [](float value) {
      const uint32_t bits = arch::bits_of(value);
      return value == value ? bits + 0x7fff + (bits >> 16 & 1) : 0x7fc00000;
    };
    return upper_halves(rounded(first), rounded(second));
  }

  // Ties go down in the first of a pair and up in the second, which is as unbiased as
  // going to even, in a third of the instructions.
  template <bool is_exact>
  LT_DEVICE static Half8 scaled(Half8 codes, Half2 scale) {
    // Unlike a multiplication, a fused one can widen its operands as it reads them.
    const auto product = [&](float code) { return arch::bits_of(fmaf(code, first_of(scale), 0)); };
    return for_each_pair(codes, [&](Half2 pair) {
      return upper_halves(product(first_of(pair)) + (is_exact ? 0 : 0x7fff),
                          product(second_of(pair)) + (is_exact ? 0 : 0x8000));
    });
  }

 private:
  LT_DEVICE static Half2 upper_halves(uint32_t first, uint32_t second) {
    return arch::permute_bytes(first, second, 0x7632);
  }
};

}  // namespace longtail::quant
