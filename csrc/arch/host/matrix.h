// The matrix instruction on the host executor.
#pragma once

#include "arch/host/matrix_core.h"

namespace longtail::arch {

constexpr int kMatrixWavesPerSimd = 2;

inline mma16::Instruction matrix_instruction() { return host::matrix_cores.compiled_for; }

template <bool is_bfloat16>
void multiply_matrices(float (&c)[mma16::kSumsPerLane], Half4 a, Half4 b) {
  host::multiply_matrices(is_bfloat16, {a, b, c});
}

}  // namespace longtail::arch
