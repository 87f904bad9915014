// What the weight-only matrix kernels are given. Strides count elements.
//
// Quantized weights are packed once, by vllm/longtail/kernels/packing.py, in
// panels of 32 columns and steps of 32 along the inner dimension:
//
//   weights  [expert][panel][step][piece][column] of 16 bytes
//   scales   [expert][panel][group][column] of fp16
//   zeros    the same, of bytes
//
// A step has one piece of 4-bit codes, or two of 8-bit ones. So neighbouring
// lanes load contiguous bytes, and each lane gets a column that it multiplies.
// fp16 weights stay as the checkpoint has them: [expert][column][inner].
//
// An fp4 scale is a byte, so two neighbouring groups share the 16 bits above.
// Each panel's scales begin with an fp32 scale for each of its columns.
#pragma once

#include "arch/types.h"

namespace longtail::quant {

constexpr int kPanelColumns = 32;
constexpr int kStepSize = 32;
// The rows of 16 bits that fp4's column scales take, ahead of a panel's groups.
constexpr int kColumnScaleRows = sizeof(float) / sizeof(Half);
// The most rows that the few-row kernel takes.
constexpr int kMaxFewRows = 16;

// The most sizes of tile, besides its own, that a kernel has code for.
constexpr int kMaxFewerRows = 4;

// A switch on the format has no default, so that a new format cannot be left out.
#pragma GCC diagnostic error "-Wswitch"
enum class Format { kInt4, kInt8, kFp4, kFp8, kFp16 };
constexpr Format kFormats[] = {Format::kInt4, Format::kInt8, Format::kFp4, Format::kFp8,
                               Format::kFp16};

struct Weights {
  Format format;
  const Half8* data;
  const Half* scales;    // null for fp16
  const uint8_t* zeros;  // null if symmetric
  int inner, columns;
  int scale_rows;   // of a panel
  int group_shift;  // step >> group_shift is the step's group, or for fp4 its pair of groups

  LT_ANYWHERE int steps() const { return ceil_div(inner, kStepSize); }
  LT_ANYWHERE int panels() const { return ceil_div(columns, kPanelColumns); }
};

// One block's rows, which all go to one expert, or all to none.
struct RouteTile {
  int32_t expert, first, rows;
};

// A route is one of a token's chosen experts, and one row of the output.
struct Routing {
  const int32_t* expert_ids;  // [routes]; null for a dense layer
  const float* weights;       // [routes], or null
  int experts, tokens;
  int routes_per_input_row;
  // Both null when each route is a tile of its own.
  const int32_t* sorted_routes;  // [routes], by expert
  const RouteTile* tiles;
};

// A dense layer's inner dimension, divided among blocks so that they fill the card.
struct Splits {
  int count;
  int steps;     // of each
  Float2* sums;  // [split][row][pair of columns]; null with one split
};

struct MatmulParams {
  Half* output;
  const Half* input;
  int output_stride, input_stride;
  int rows;  // of the output
  Weights weights;
  const Half* bias;  // [expert][column], or null
  Routing routing;
  int rows_per_tile;  // of a dense layer
  Splits splits;
  bool is_bfloat16;  // the inputs, the bias and the outputs
};

}  // namespace longtail::quant
