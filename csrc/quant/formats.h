// Turns one lane's packed step into fp16 operands. For integer codes the result
// is (code - zero) * scale with one rounding, as in plain dequantization.
#pragma once

#include <type_traits>

#include "arch/float8.h"
#include "quant/params.h"

namespace longtail::quant {

constexpr int kChunksPerStep = kStepSize / kHalvesPerChunk;

// Or-ing a code into the mantissa of 1024 converts it: there, one unit is 1.
constexpr Half2 kBoth = 0x00010001u;
constexpr Half2 k1024 = 0x6400 * kBoth, kOne = 0x3c00 * kBoth;
constexpr Half2 kMinus1024 = 0xe400 * kBoth;

LT_DEVICE Half8 scaled(Half8 values, Half2 scale) {
  return {{arch::multiply_halves(values.low.low, scale),
           arch::multiply_halves(values.low.high, scale)},
          {arch::multiply_halves(values.high.low, scale),
           arch::multiply_halves(values.high.high, scale)}};
}

// Each format gives chunk(pieces, index, scale in both halves, zero point).

struct Int4 {
  static constexpr const char* kName = "int4";
  static constexpr int kPieces = 1;
  static constexpr bool kIsPacked = true;
  static constexpr int kSymmetricZero = 8;

  // A word's nibbles hold elements 0, 2, 4, 6, 1, 3, 5, 7.
  LT_DEVICE static Half8 chunk(const Half8 (&pieces)[kPieces], int index, Half2 scale,
                               uint32_t zero) {
    constexpr Half2 kSixteenth = 0x2c00 * kBoth, kMinus64 = 0xd400 * kBoth;
    const auto four = [&](uint32_t word) -> Half4 {
      return {arch::fma_halves(arch::mask_and_set(word, 0x000f * kBoth, k1024), kOne,
                               kMinus1024 + zero * kBoth),
              // Left in place, this nibble reads as 16 times its code.
              arch::fma_halves(arch::mask_and_set(word, 0x00f0 * kBoth, k1024), kSixteenth,
                               kMinus64 + zero * 16 * kBoth)};
    };
    const uint32_t word = word_of(pieces[0], index);
    return scaled({four(word), four(word >> 8)}, scale);
  }
};

struct Int8 {
  static constexpr const char* kName = "int8";
  static constexpr int kPieces = 2;
  static constexpr bool kIsPacked = true;
  static constexpr int kSymmetricZero = 128;

  LT_DEVICE static Half8 chunk(const Half8 (&pieces)[kPieces], int index, Half2 scale,
                               uint32_t zero) {
    const auto two = [&](uint32_t word, uint32_t selector) {
      return arch::fma_halves(arch::permute_bytes(word, k1024, selector), kOne,
                              kMinus1024 + zero * kBoth);
    };
    const Half4 words = index % 2 ? pieces[index / 2].high : pieces[index / 2].low;
    return scaled({{two(words.low, 0x5150), two(words.low, 0x5352)},
                   {two(words.high, 0x5150), two(words.high, 0x5352)}},
                  scale);
  }
};

// E4M3. Packing refuses NaN, and multiplies the scales by e4m3().unwidened.
struct Fp8 {
  static constexpr const char* kName = "fp8";
  static constexpr int kPieces = 2;
  static constexpr bool kIsPacked = true;
  static constexpr int kSymmetricZero = 0;

  LT_DEVICE static Half8 chunk(const Half8 (&pieces)[kPieces], int index, Half2 scale, uint32_t) {
    const Half4 words = index % 2 ? pieces[index / 2].high : pieces[index / 2].low;
    return scaled(widen<false>(e4m3(), {words.low, words.high}), scale);
  }
};

struct Fp16 {
  static constexpr const char* kName = "fp16";
  static constexpr int kPieces = kChunksPerStep;
  static constexpr bool kIsPacked = false;
  static constexpr int kSymmetricZero = 0;

  LT_DEVICE static Half8 chunk(const Half8 (&pieces)[kPieces], int index, Half2, uint32_t) {
    return pieces[index];
  }
};

// Most checkpoints have this format, so only it is compiled for more sizes of tile.
template <class Format>
constexpr bool kIsInt4 = std::is_same_v<Format, Int4>;

}  // namespace longtail::quant
