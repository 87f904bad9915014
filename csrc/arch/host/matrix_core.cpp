#include "arch/host/matrix_core.h"

#include <immintrin.h>

#include <bit>

namespace longtail::host {

MatrixCores matrix_cores;

namespace {

__m128 widen(bool is_bfloat16, Half4 values) {
  const __m128i bits = _mm_cvtsi64_si128(std::bit_cast<int64_t>(values));
  return is_bfloat16 ? _mm_castsi128_ps(_mm_unpacklo_epi16(_mm_setzero_si128(), bits))
                     : _mm_cvtph_ps(bits);
}

}  // namespace

void accumulate_matrices(bool is_bfloat16, const MmaOperands (&lanes)[mma16::kLanes]) {
  using mma16::kSize;
  float a[kSize][kSize], b[kSize][kSize], d[kSize][kSize];
  for (int lane = 0; lane < mma16::kLanes; ++lane) {
    const __m128 a_values = widen(is_bfloat16, lanes[lane].a);
    const __m128 b_values = widen(is_bfloat16, lanes[lane].b);
    for (int element = 0; element < 4; ++element) {
      const int k = 4 * (lane / kSize) + element;
      a[lane % kSize][k] = a_values[element];
      b[k][lane % kSize] = b_values[element];
    }
  }
  for (int row = 0; row < kSize; ++row) {
    for (int first = 0; first < kSize; first += 8) {
      __m256 sums = _mm256_setzero_ps();
      for (int k = 0; k < kSize; ++k) {
        sums = _mm256_fmadd_ps(_mm256_set1_ps(a[row][k]), _mm256_loadu_ps(&b[k][first]), sums);
      }
      _mm256_storeu_ps(&d[row][first], sums);
    }
  }
  for (int lane = 0; lane < mma16::kLanes; ++lane) {
    for (int element = 0; element < mma16::kSumsPerLane; ++element) {
      const mma16::Cell cell = mma16::result_cell(matrix_cores.of_chip, lane, element);
      lanes[lane].c[element] += d[cell.row][cell.column];
    }
  }
}

}  // namespace longtail::host
