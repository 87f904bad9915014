// Which lane holds which element in AMD's and Hygon's 16 x 16 x 16 matrix instruction.
//
// A wave computes D += A * B. Lane 16 * g + r supplies elements 4 * g to 4 * g + 3 of
// A's row r and of B's column r. The two vendors differ only in where D's elements go.
#pragma once

#include "arch/types.h"

namespace longtail::mma16 {

constexpr int kSize = 16, kLanes = 64;
constexpr int kGroups = kLanes / kSize;
constexpr int kSumsPerLane = kSize * kSize / kLanes;

// As vllm/longtail/hardware/table.toml names them: AMD's, and Hygon's.
enum class Instruction { kNone, kMfma, kMmac };

struct Cell {
  int row, column;
};

LT_ANYWHERE constexpr Cell result_cell(Instruction instruction, int lane, int element) {
  const int place = lane % kSize, group = lane / kSize;
  return instruction == Instruction::kMmac ? Cell{place, group + kGroups * element}
                                           : Cell{kSumsPerLane * group + element, place};
}

}  // namespace longtail::mma16
