// Runs single blocks of a grid that would take too long as a whole.
#pragma once

#include "arch/host/executor.h"

namespace longtail::host {

// Blocks are numbered with x fastest. Both throw as execute() does.
void count_block(const Launch& launch, int block, const Meter& meter);

// Runs the block up to its first mma or dot product, or to its end if it has none.
bool block_multiplies(const Launch& launch, int block);

}  // namespace longtail::host
