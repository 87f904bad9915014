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
};

// Every function here throws std::runtime_error for a name that it does not know.
Format format_named(const std::string& name);

// A variant is one tiling, compiled for one format. Each is right for any shape.
std::vector<std::string> variant_names(Format format);
BlockTile tile_of(Format format, const std::string& variant_name);

// Reads only the sizes in `params`.
std::string default_variant_name(const MatmulParams& params, const arch::Stream& stream);

// `weights` are packed, and `output` is [column][inner].
void launch_dequantize(Half* output, const Weights& weights, const arch::Stream& stream);

// With no name, the shape decides the variant. Sets params.routing's sorted_routes
// and tiles itself.
void launch_matmul(MatmulParams params, const std::optional<std::string>& variant_name,
                   const ScratchAllocator& allocate, const arch::Stream& stream);

}  // namespace longtail::quant
