// Divides a dense layer's inner dimension among blocks, and adds up their sums.
#pragma once

#include "arch/arch.h"
#include "quant/params.h"

namespace longtail::quant {

constexpr int kMaxSplits = 8;
// For each multiprocessor. It bounds the scratch memory: 40 MiB on a V100.
constexpr int kMaxSplitBlocks = 8;
// Above this, a split's second launch would cost more than it gains.
constexpr int kFullPercent = 85;

struct SplitPlan {
  int count, stages;  // of each split
  int fill_percent;   // of the multiprocessors' time, until the last block ends
};

// The fewest splits that fill the card, or else those that come nearest. With one
// split, each of `tiles` blocks would run `stages` iterations.
inline SplitPlan plan_splits(int64_t tiles, int stages, int most_splits, int multiprocessors) {
  const auto plan = [&](int wanted) {
    const int length = ceil_div(stages, wanted), count = ceil_div(stages, length);
    const int64_t waves = max_of<int64_t>(1, ceil_div<int64_t>(tiles * count, multiprocessors));
    return SplitPlan{count, length, int(100 * tiles * stages / (waves * multiprocessors * length))};
  };
  SplitPlan best = plan(1);
  for (int count = 2; count <= kMaxSplits && best.fill_percent < kFullPercent; ++count) {
    if (count > most_splits || tiles * count > kMaxSplitBlocks * multiprocessors) break;
    if (plan(count).fill_percent > best.fill_percent) best = plan(count);
  }
  return best;
}

LT_DEVICE Float2* split_sum(const MatmulParams& params, int split, int row, int column) {
  const int pairs = params.weights.columns / 2;
  return params.splits.sums + (int64_t(split) * params.rows + row) * pairs + column / 2;
}

constexpr int kAddingThreads = 256;

// Grid: (row, run of columns). A thread adds a pair of columns, in a fixed order.
template <class Activations>
LT_KERNEL(kAddingThreads) void add_splits(const MatmulParams params) {
  const int row = arch::block_index().x;
  const int column = 2 * (arch::block_index().y * kAddingThreads + arch::thread_index());
  if (column >= params.weights.columns) return;
  Float2 parts[kMaxSplits];
  LT_UNROLL
  for (int split = 0; split < kMaxSplits; ++split) {
    parts[split] =
        arch::load_global(split_sum(params, split, row, column), split < params.splits.count);
  }
  Float2 sum{0, 0};
  LT_UNROLL
  for (const Float2& part : parts) sum = {sum.x + part.x, sum.y + part.y};
  if (params.bias) {
    sum.x += Activations::to_float(arch::load_global(params.bias + column));
    sum.y += Activations::to_float(arch::load_global(params.bias + column + 1));
  }
  Half* output = params.output + int64_t(row) * params.output_stride + column;
  arch::store_global(reinterpret_cast<Half2*>(output), Activations::pack(sum.x, sum.y));
}

}  // namespace longtail::quant
