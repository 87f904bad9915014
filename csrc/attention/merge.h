// Merges the results of one query row's splits, in a fixed order.
#pragma once

#include "attention/softmax.h"

namespace longtail::attention {

// Where a row's splits lie among the partial results.
struct RowSplits {
  int64_t first;
  int stride, count;
};

// A warp merges one slice of the dims. Neighbouring lanes divide the slice, and
// those at a distance of `partials.slice_lanes` divide the splits.
LT_DEVICE void merge_slice(const AttentionParams& params, const Partials& partials, RowSplits splits,
                           int token, int head, int slice) {
  const unsigned lane = arch::thread_index(), lanes = partials.slice_lanes;
  const int dim = (slice * lanes + lane % lanes) * kDimsPerMergeLane;
  const bool in_head = dim < params.value_size();

  RunningSoftmax softmax;
  Float4 merged{};
  const int step = arch::kWarpSize / lanes;
  LT_NO_UNROLL
  for (int first = lane / lanes; first < splits.count; first += kMergeLoadsInFlight * step) {
    Float2 totals[kMergeLoadsInFlight];
    Float4 outputs[kMergeLoadsInFlight];
    LT_UNROLL
    for (int turn = 0; turn < kMergeLoadsInFlight; ++turn) {
      const int split = first + turn * step;
      const int64_t index = splits.first + int64_t(split) * splits.stride;
      const float* output = partials.outputs + index * params.value_size() + dim;
      totals[turn] = arch::load_global(partials.totals + index, split < splits.count);
      outputs[turn] =
          arch::load_global(reinterpret_cast<const Float4*>(output), split < splits.count && in_head);
    }
    LT_UNROLL
    for (int turn = 0; turn < kMergeLoadsInFlight; ++turn) {
      const float maximum = first + turn * step < splits.count ? totals[turn].x : -INFINITY;
      const float shrink = softmax.admit(maximum), weight = softmax.weight(maximum);
      softmax.sum += weight * totals[turn].y;
      LT_UNROLL
      for (int index = 0; index < kDimsPerMergeLane; ++index) {
        merged.items[index] = merged.items[index] * shrink + weight * outputs[turn].items[index];
      }
    }
  }

  LT_UNROLL
  for (unsigned mask = kMinSliceLanes; mask < arch::kWarpSize; mask *= 2) {
    if (mask < lanes) continue;
    const float shrink = softmax.admit(arch::shuffle_xor(softmax.maximum, mask));
    softmax.sum += arch::shuffle_xor(softmax.sum, mask);
    LT_UNROLL
    for (float& item : merged.items) {
      item *= shrink;
      item += arch::shuffle_xor(item, mask);
    }
  }

  write_log_sum(params, softmax, token, head, slice == 0 && lane == 0);
  const float factor = output_factor(params, softmax, head);
  const auto pair = [&](int index) {
    return arch::pack_halves(merged.items[index] * factor, merged.items[index + 1] * factor);
  };
  arch::store_global(reinterpret_cast<Half4*>(params.output.row(token, head) + dim),
                     Half4{pair(0), pair(2)}, in_head && lane < lanes);
}

}  // namespace longtail::attention
