// Turns one lane's packed step into fp16 numbers, exactly: for integers, code - zero.
// activations.h then scales them with one rounding, as plain dequantization does.
#pragma once

#include <stdexcept>
#include <type_traits>

#include "arch/float8.h"
#include "quant/params.h"

namespace longtail::quant {

constexpr int kChunksPerStep = kStepSize / kHalvesPerChunk;

// Or-ing a code into the mantissa of 1024 converts it: there, one unit is 1.
constexpr Half2 kBoth = 0x00010001u;
constexpr Half2 k1024 = 0x6400 * kBoth, kOne = 0x3c00 * kBoth;
constexpr Half2 kMinus1024 = 0xe400 * kBoth;

// Each format gives chunk(pieces, index, zero point).

struct Int4 {
  static constexpr const char* kName = "int4";
  static constexpr int kPieces = 1;
  static constexpr bool kIsPacked = true;
  static constexpr int kSymmetricZero = 8;

  // A word's nibbles hold elements 0, 2, 4, 6, 1, 3, 5, 7.
  LT_DEVICE static Half8 chunk(const Half8 (&pieces)[kPieces], int index, uint32_t zero) {
    constexpr Half2 kSixteenth = 0x2c00 * kBoth, kMinus64 = 0xd400 * kBoth;
    const auto four = [&](uint32_t word) -> Half4 {
      return {arch::fma_halves(arch::mask_and_set(word, 0x000f * kBoth, k1024), kOne,
                               kMinus1024 + zero * kBoth),
              // Left in place, this nibble reads as 16 times its code.
              arch::fma_halves(arch::mask_and_set(word, 0x00f0 * kBoth, k1024), kSixteenth,
                               kMinus64 + zero * 16 * kBoth)};
    };
    const uint32_t word = word_of(pieces[0], index);
    return {four(word), four(word >> 8)};
  }
};

// Packing multiplies the scales by 256, so that small ones stay normal in fp16.
struct Int8 {
  static constexpr const char* kName = "int8";
  static constexpr int kPieces = 2;
  static constexpr bool kIsPacked = true;
  static constexpr int kSymmetricZero = 128;

  LT_DEVICE static Half8 chunk(const Half8 (&pieces)[kPieces], int index, uint32_t zero) {
    // In the mantissa of 4, one unit is 1 / 256.
    constexpr Half2 kFour = 0x4400 * kBoth, kMinusFour = 0xc400 * kBoth;
    const auto two = [&](uint32_t word, uint32_t selector) {
      return arch::fma_halves(arch::permute_bytes(word, kFour, selector), kOne,
                              kMinusFour + zero * kBoth);
    };
    const Half4 words = index % 2 ? pieces[index / 2].high : pieces[index / 2].low;
    return {{two(words.low, 0x5150), two(words.low, 0x5352)},
            {two(words.high, 0x5150), two(words.high, 0x5352)}};
  }
};

// E2M1, as in NVFP4 and MXFP4. A code's bits, moved into an fp16, read as its value
// times 2^-14. Packing brings each column's largest scale near 2^16, so code * scale
// is exact in fp16 whatever the checkpoint's range. All the rest, NVFP4's global scale
// included, is in the column's scale, which multiplies the fp32 sum.
struct Fp4 {
  static constexpr const char* kName = "fp4";
  static constexpr int kPieces = 1;
  static constexpr bool kIsPacked = true;
  static constexpr int kSymmetricZero = 0;

  // A scale's byte is an fp16's exponent and the top of its mantissa. A pair of scales
  // serves the two halves of a step, or with groups of 32 two steps.
  LT_DEVICE static Half2 scale_of(Half2 pair, int group_shift, int step, int chunk) {
    const int byte = group_shift ? step & 1 : chunk / 2;
    return (pair >> 8 * byte & 0xff) * (kBoth << 7);
  }

  // The low half of a word has the even elements, and the high half the odd ones. From
  // the top down, a half has the signs of pairs 0, 2, 3, 1 and the magnitudes of 0, 1, 2, 3.
  LT_DEVICE static Half8 chunk(const Half8 (&pieces)[kPieces], int index, uint32_t) {
    constexpr Half2 kSign = 0x8000 * kBoth, kMagnitude = 0x0e00 * kBoth;
    const uint32_t word = word_of(pieces[0], index);
    const auto in_one_shift = [&](int pair) { return word << 3 * pair & (kSign | kMagnitude); };
    const auto in_two_shifts = [&](int pair) {
      return arch::mask_and_set(word << (pair - 1), kSign, word << 3 * pair & kMagnitude);
    };
    return {{in_one_shift(0), in_one_shift(1)}, {in_two_shifts(2), in_two_shifts(3)}};
  }
};

// E4M3. Packing refuses NaN, and multiplies the scales by e4m3().unwidened.
struct Fp8 {
  static constexpr const char* kName = "fp8";
  static constexpr int kPieces = 2;
  static constexpr bool kIsPacked = true;
  static constexpr int kSymmetricZero = 0;

  LT_DEVICE static Half8 chunk(const Half8 (&pieces)[kPieces], int index, uint32_t) {
    const Half4 words = index % 2 ? pieces[index / 2].high : pieces[index / 2].low;
    return widen<false>(e4m3(), {words.low, words.high});
  }
};

struct Fp16 {
  static constexpr const char* kName = "fp16";
  static constexpr int kPieces = kChunksPerStep;
  static constexpr bool kIsPacked = false;
  static constexpr int kSymmetricZero = 0;

  LT_DEVICE static Half8 chunk(const Half8 (&pieces)[kPieces], int index, uint32_t) {
    return pieces[index];
  }
};

// Calls `visit` with the format's type.
template <class Visit>
auto with_format(Format format, Visit visit) {
  switch (format) {
    case Format::kInt4: return visit(Int4{});
    case Format::kInt8: return visit(Int8{});
    case Format::kFp4: return visit(Fp4{});
    case Format::kFp8: return visit(Fp8{});
    case Format::kFp16: return visit(Fp16{});
  }
  throw std::logic_error("not a weight format");
}

template <class Format>
constexpr bool kIsFp4 = std::is_same_v<Format, Fp4>;

// Most checkpoints have 4 bits, so only those formats are compiled for more sizes of tile.
template <class Format>
constexpr bool kHas4Bits = Format::kPieces == 1;

}  // namespace longtail::quant
