// Softmax over keys that arrive in pieces. Logits are in base 2.
#pragma once

#include <cmath>

#include "arch/arch.h"
#include "attention/params.h"

namespace longtail::attention {

constexpr float kLog2E = 1.4426950408889634f;

// The weight of a logit x is 2^(x - shift()), and `sum` adds the weights.
struct RunningSoftmax {
  float maximum = -INFINITY;
  float sum = 0;

  // Finite even before the first visible key, so that no weight is NaN.
  LT_DEVICE float shift() const { return maximum == -INFINITY ? 0.0f : maximum; }
  LT_DEVICE float weight(float logit) const { return arch::fast_exp2(logit - shift()); }

  // Makes room for `logit`. Returns the factor by which earlier weights shrink.
  LT_DEVICE float admit(float logit) {
    const float previous = maximum;
    maximum = fmaxf(maximum, logit);
    const float factor = weight(previous);
    sum *= factor;
    return factor;
  }
};

// What keys or values, as the products get them, must be multiplied by.
LT_DEVICE float scale_of(const AttentionParams& params, const PagedTensor& cached) {
  return params.cache.is_float8 ? params.cache.format.unwidened * arch::load_global(cached.scale) : 1;
}

// What turns a head's weighted sum of values into its output. A sink is one
// more logit, with no value. A row that sees no key gives zeros; NaN stays NaN.
LT_DEVICE float output_factor(const AttentionParams& params, RunningSoftmax softmax, int head) {
  float factor = scale_of(params, params.cache.values);
  if (params.sinks) {
    const float sink =
        params.sinks_are_half
            ? arch::to_float(arch::load_global(static_cast<const Half*>(params.sinks) + head))
            : arch::load_global(static_cast<const float*>(params.sinks) + head);
    factor *= softmax.admit(sink * kLog2E);
    softmax.sum += softmax.weight(sink * kLog2E);
  }
  return softmax.sum == 0 ? 0.0f : factor * arch::fast_reciprocal(softmax.sum);
}

// With this, the caller can merge the outputs of calls that each had some of a row's keys.
LT_DEVICE void write_log_sum(const AttentionParams& params, RunningSoftmax softmax, int token,
                             int head, bool active) {
  if (!params.log_sums) return;
  arch::store_global(params.log_sums + (head * params.tokens + token),
                     (softmax.shift() + log2f(softmax.sum)) * (1 / kLog2E), active);
}

}  // namespace longtail::attention
