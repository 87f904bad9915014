// What one wave's 16 x 16 x 16 matrix instruction computes.
#pragma once

#include "arch/host/tensor_core.h"
#include "arch/mma16.h"

namespace longtail::host {

// A card has these fixed. They differ only to show what a wrong guess at a layout does.
struct MatrixCores {
  mma16::Instruction of_chip = mma16::Instruction::kNone;
  mma16::Instruction compiled_for = mma16::Instruction::kNone;
};
extern MatrixCores matrix_cores;

// For the running kernel.
void multiply_matrices(bool is_bfloat16, MmaOperands operands);

// For the executor, once all the lanes have come. Subnormal operands count.
void accumulate_matrices(bool is_bfloat16, const MmaOperands (&lanes)[mma16::kLanes]);

}  // namespace longtail::host
