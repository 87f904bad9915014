#include "quant/launch.h"

#include <bit>
#include <stdexcept>

#include "quant/dequantize.h"
#include "quant/sort.h"

#ifdef LONGTAIL_FAMILY_GCN
#include "quant/gcn/matrix_variants.h"
#include "quant/gcn/variants.h"
#else
#include "quant/volta/variants.h"
#endif

namespace longtail::quant {
namespace {

int rows_per_expert(const MatmulParams& params) {
  if (params.routing.experts == 0) return params.rows;
  // Routing is uneven, and a second tile reads the expert's weights again.
  const int mean = ceil_div(params.rows, params.routing.experts);
  return min_of(params.routing.tokens, mean + max_of(2, mean / 2));
}

// Calls `visit` with a type from activations.h.
template <class Visit>
void with_activations([[maybe_unused]] bool is_bfloat16, Visit visit) {
#ifdef LONGTAIL_FAMILY_GCN
  if (is_bfloat16) return visit(Bfloat16{});
#endif
  visit(Float16{});
}

std::vector<Variant> variants_of(Format format, bool is_bfloat16) {
  std::vector<Variant> variants;
  if (!is_bfloat16) {
    variants = with_format(format, [](auto type) { return all_variants<decltype(type)>(); });
  }
#ifdef LONGTAIL_FAMILY_GCN
  for (const Variant& variant : matrix_variants(format, is_bfloat16)) variants.push_back(variant);
#endif
  return variants;
}

std::string name_of(Format format) {
  return with_format(format, [](auto type) { return std::string(decltype(type)::kName); });
}

// The choice with that name. `what` is the op's argument.
template <class Choices, class NameOf>
auto find_named(const char* what, const std::string& name, const Choices& choices,
                NameOf name_of_choice) {
  std::string known;
  for (const auto& choice : choices) {
    if (name_of_choice(choice) == name) return choice;
    known += (known.empty() ? "" : ", ") + name_of_choice(choice);
  }
  throw std::runtime_error(std::string(what) + " must be one of " + known + ", not " + name);
}

Variant variant_named(Format format, bool is_bfloat16, const std::string& name) {
  return find_named("variant", name, variants_of(format, is_bfloat16),
                    [](const Variant& variant) { return variant.name(); });
}

Variant choose_variant(const MatmulParams& params, int multiprocessors) {
  const int rows = rows_per_expert(params);
#ifdef LONGTAIL_FAMILY_GCN
  if (const auto variant = default_matrix_variant(params, rows, multiprocessors)) return *variant;
#endif
  if (params.is_bfloat16) throw std::runtime_error("no variant of this build takes bf16");
  return with_format(params.weights.format, [&](auto type) {
    return default_variant<decltype(type)>(params, rows, multiprocessors);
  });
}

// Gives the tiles nearly equal rows, in whole bands, and splits them to fill the card.
Index3 divide_dense(MatmulParams& params, const Variant& variant, const ScratchAllocator& allocate,
                    const arch::Stream& stream) {
  const BlockTile tile = variant.tile;
  const int tiles = ceil_div(params.rows, tile.rows), band = min_of(tile.rows, variant.band_rows);
  params.rows_per_tile = ceil_div(params.rows, tiles * band) * band;
  if (tile.min_split_inner) {
    const SplitPlan plan = variant.split_plan(params, stream.multiprocessors());
    params.splits = {plan.count, plan.stages * tile.inner / kStepSize, nullptr};
    if (plan.count > 1) {
      const int64_t sums = int64_t(plan.count) * params.rows * params.weights.columns;
      params.splits.sums = static_cast<Float2*>(allocate(sums * sizeof(float)));
    }
  }
  return {tiles, ceil_div(params.weights.columns, tile.columns), params.splits.count};
}

Index3 divide_routes(MatmulParams& params, BlockTile tile) {
  Routing& routing = params.routing;
  int tiles = params.rows;
  if (routing.sorted_routes) {
    const SortedLayout layout{params.rows, routing.experts};
    const int rows = std::bit_floor(unsigned(tile.rows));
    routing.tiles = reinterpret_cast<const RouteTile*>(routing.sorted_routes + layout.table(rows));
    tiles = layout.tiles(rows);
  }
  return {tiles, ceil_div(params.weights.columns, tile.columns)};
}

}  // namespace

Format format_named(const std::string& name) {
  return find_named("format", name, kFormats, name_of);
}

std::vector<std::string> variant_names(Format format, bool is_bfloat16) {
  std::vector<std::string> names;
  for (const Variant& variant : variants_of(format, is_bfloat16)) names.push_back(variant.name());
  return names;
}

BlockTile tile_of(Format format, const std::string& variant_name) {
  return variant_named(format, variant_name.ends_with(kBfloat16Suffix), variant_name).tile;
}

std::string default_variant_name(const MatmulParams& params, const arch::Stream& stream) {
  return choose_variant(params, stream.multiprocessors()).name();
}

void launch_dequantize(Half* output, bool is_bfloat16, const Weights& weights,
                       const arch::Stream& stream) {
  with_format(weights.format, [&](auto type) {
    if constexpr (decltype(type)::kIsPacked) {
      using Tile = DequantizeTiling<decltype(type)>;
      const LaunchShape shape{{weights.panels() * Tile::stages(weights)},
                              Tile::kThreads,
                              sizeof(typename Tile::SharedMemory)};
      with_activations(is_bfloat16, [&](auto activations) {
        stream.launch("dequantize", dequantize<Tile, decltype(activations)>, shape,
                      DequantizeParams{reinterpret_cast<Half8*>(output), weights});
      });
    }
  });
}

int64_t sorted_words(int routes, int experts) { return SortedLayout{routes, experts}.words(); }

void launch_sort(int32_t* sorted, const int32_t* expert_ids, int routes, int experts,
                 const arch::Stream& stream) {
  if (routes == 0) return;
  stream.launch("sort_routes", sort_routes, {{experts + 1}, arch::kWarpSize},
                SortParams{sorted, expert_ids, {routes, experts}});
}

void launch_matmul(MatmulParams params, const std::optional<std::string>& variant_name,
                   const ScratchAllocator& allocate, const arch::Stream& stream) {
  if (params.rows == 0) return;
  const Variant variant =
      variant_name ? variant_named(params.weights.format, params.is_bfloat16, *variant_name)
                   : choose_variant(params, stream.multiprocessors());
  const bool is_dense = params.routing.experts == 0;
  params.splits = {1, params.weights.steps(), nullptr};
  const Index3 grid = is_dense ? divide_dense(params, variant, allocate, stream)
                               : divide_routes(params, variant.tile);
  const std::string name =
      (is_dense ? variant.kernel_name : "expert_matmul") + (":" + variant.name());
  stream.launch(name.c_str(), variant.kernel, {grid, variant.threads, variant.shared_bytes}, params);
  if (params.splits.sums) {
    const int runs = ceil_div(params.weights.columns, 2 * kAddingThreads);
    with_activations(params.is_bfloat16, [&](auto activations) {
      stream.launch("add_splits", add_splits<decltype(activations)>,
                    {{params.rows, runs}, kAddingThreads}, params);
    });
  }
}

}  // namespace longtail::quant
