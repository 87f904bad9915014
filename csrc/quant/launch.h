// Chooses and launches the weight-only matrix kernels. Knows nothing of torch.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "arch/arch.h"
#include "arch/scratch.h"
#include "quant/params.h"

namespace longtail::quant {

// What a block multiplies in one iteration of its main loop.
struct BlockTile {
  int rows, columns, inner;
  // As in TileSizes. They tell a check which shapes reach all of the code.
  int min_split_inner = 0;
  int fewer_rows[kMaxFewerRows] = {};
};

// Every function here throws std::runtime_error for a name that it does not know.
Format format_named(const std::string& name);

// A variant is one tiling, compiled for one format. Each is right for any shape.
// Only the matrix cores of GCN chips have any for bf16 activations.
std::vector<std::string> variant_names(Format format, bool is_bfloat16);
BlockTile tile_of(Format format, const std::string& variant_name);

// Reads only the sizes in `params`.
std::string default_variant_name(const MatmulParams& params, const arch::Stream& stream);

// `weights` are packed, and `output` is [column][inner].
void launch_dequantize(Half* output, bool is_bfloat16, const Weights& weights,
                       const arch::Stream& stream);

// Sorts routes by expert into `sorted`, which has sorted_words() elements.
int64_t sorted_words(int routes, int experts);
void launch_sort(int32_t* sorted, const int32_t* expert_ids, int routes, int experts,
                 const arch::Stream& stream);

// With no name, the shape decides the variant. Sets routing.tiles, rows_per_tile and
// splits in `params` itself.
void launch_matmul(MatmulParams params, const std::optional<std::string>& variant_name,
                   const ScratchAllocator& allocate, const arch::Stream& stream);

}  // namespace longtail::quant
