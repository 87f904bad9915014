// The weight-only matrix ops, on libtorch's stable ABI. docs/dev/kernels.md describes them.
#include <algorithm>
#include <bit>
#include <stdexcept>
#include <string>
#include <vector>

#include "ops/argument.h"
#include "quant/launch.h"

namespace longtail::ops {
namespace {

using namespace quant;
using OptionalString = std::optional<std::string>;

// A shift that puts every step in group 0.
constexpr int kOneGroup = 30;

template <class Element>
const Element* contiguous(const char* name, const Tensor& tensor, const Tensor& peer,
                          ScalarType type, std::optional<int64_t> experts,
                          std::vector<int64_t> shape, int64_t alignment = sizeof(Element)) {
  if (experts) shape.insert(shape.begin(), *experts);
  const Argument argument(name, tensor, peer);
  argument.has_type(type).has_shape(shape).has_rows(alignment);
  STD_TORCH_CHECK(tensor.is_contiguous(), name, " must be contiguous");
  return argument.data<const Element>();
}

// How vllm/longtail/kernels/packing.py holds a quantized format.
struct Packing {
  ScalarType type;
  int pieces_per_step;
  bool takes_zeros = false;
  ScalarType scale_type = ScalarType::Half;
};

// Nothing for weights that stay as the checkpoint has them.
std::optional<Packing> packing_of(Format format) {
  switch (format) {
    case Format::kInt4:
      return Packing{.type = ScalarType::Int, .pieces_per_step = 1, .takes_zeros = true};
    case Format::kInt8:
      return Packing{.type = ScalarType::Byte, .pieces_per_step = 2, .takes_zeros = true};
    case Format::kFp4:
      return Packing{.type = ScalarType::Int, .pieces_per_step = 1, .scale_type = ScalarType::Short};
    case Format::kFp8:
      return Packing{.type = ScalarType::Float8_e4m3fn, .pieces_per_step = 2};
    case Format::kFp16:
      return std::nullopt;
  }
  throw std::logic_error("not a weight format");
}

void set_groups(Weights& weights, int64_t group_size) {
  if (weights.format == Format::kFp4) {
    STD_TORCH_CHECK(group_size == kStepSize / 2 || group_size == kStepSize,
                    "group_size must be 16 or 32 for fp4 weights, not ", group_size);
    weights.scale_rows = kColumnScaleRows + ceil_div(weights.inner, 2 * int(group_size));
    weights.group_shift = group_size == kStepSize;
    return;
  }
  const bool is_per_channel = group_size >= weights.inner;
  STD_TORCH_CHECK(is_per_channel || (group_size >= kStepSize && std::has_single_bit(size_t(group_size))),
                  "group_size must be a power of two from ", kStepSize,
                  ", or the whole inner dimension, not ", group_size);
  weights.scale_rows = int(ceil_div<int64_t>(weights.inner, group_size));
  weights.group_shift = is_per_channel ? kOneGroup : std::countr_zero(size_t(group_size / kStepSize));
}

// bf16 if the tensor has it and some variant takes it, or else fp16.
ScalarType activation_type(const Tensor& tensor, const std::string& format) {
  const bool is_bfloat16 = tensor.scalar_type() == ScalarType::BFloat16 &&
                           !variant_names(format_named(format), true).empty();
  return is_bfloat16 ? ScalarType::BFloat16 : ScalarType::Half;
}

// `width_step` is what the width, and the rows' alignment, are multiples of.
Half* matrix(const char* name, const Tensor& tensor, const Tensor& peer, ScalarType type,
             int width_step) {
  const Argument argument(name, tensor, peer);
  argument.has_type(type).has_shape({kAnySize, kAnySize});
  STD_TORCH_CHECK(tensor.size(1) > 0 && tensor.size(1) % width_step == 0, name,
                  "'s width must be a multiple of ", width_step, ", not ", tensor.size(1));
  return argument.has_rows(width_step * sizeof(Half)).data<Half>();
}

// `experts` is absent for a dense layer.
Weights describe_weights(const Tensor& peer, const std::string& format, const Tensor& weight,
                         const OptionalTensor& scales, const OptionalTensor& zeros,
                         int64_t group_size, std::optional<int64_t> experts, int64_t columns,
                         int64_t inner) {
  Weights weights{};
  weights.inner = to_int(inner, "the inner dimension");
  weights.columns = to_int(columns, "the number of columns");
  weights.format = format_named(format);
  const std::optional<Packing> packing = packing_of(weights.format);
  if (!packing) {
    STD_TORCH_CHECK(!scales && !zeros, "fp16 weights take no scales and no zeros");
    weights.data = contiguous<Half8>("weight", weight, peer, ScalarType::Half, experts,
                                     {weights.columns, weights.inner});
    return weights;
  }

  const int64_t pieces = weights.steps() * packing->pieces_per_step;
  const int64_t piece_size = sizeof(Half8) / weight.element_size();
  weights.data = contiguous<Half8>("weight", weight, peer, packing->type, experts,
                                   {weights.panels(), pieces, kPanelColumns, piece_size});
  set_groups(weights, group_size);
  const std::vector<int64_t> per_group{weights.panels(), weights.scale_rows, kPanelColumns};
  STD_TORCH_CHECK(scales, "quantized weights need scales");
  weights.scales = contiguous<Half>("scales", *scales, peer, packing->scale_type, experts, per_group,
                                    weights.format == Format::kFp4 ? sizeof(float) : sizeof(Half));
  to_int(scales->numel(), "the number of scales");
  if (zeros) {
    STD_TORCH_CHECK(packing->takes_zeros, format, " weights take no zeros");
    weights.zeros = contiguous<uint8_t>("zeros", *zeros, peer, ScalarType::Byte, experts, per_group);
  }
  return weights;
}

// Fills in all but the routing.
MatmulParams describe(const Tensor& output, const Tensor& input, const std::string& format,
                      const Tensor& weight, const OptionalTensor& scales,
                      const OptionalTensor& zeros, int64_t group_size, const OptionalTensor& bias,
                      std::optional<int64_t> experts, int column_step = kHalvesPerChunk) {
  MatmulParams params{};
  const ScalarType type = activation_type(input, format);
  params.is_bfloat16 = type == ScalarType::BFloat16;
  params.input = matrix("input", input, input, type, kHalvesPerChunk);
  params.output = matrix("output", output, input, type, column_step);
  params.input_stride = to_int(input.stride(0), "input's stride");
  params.output_stride = to_int(output.stride(0), "output's stride");
  params.rows = to_int(output.size(0), "the number of rows");

  params.weights = describe_weights(input, format, weight, scales, zeros, group_size, experts,
                                    output.size(1), input.size(1));
  if (bias) {
    params.bias = contiguous<Half>("bias", *bias, input, type, experts, {output.size(1)});
  }
  return params;
}

void run(const MatmulParams& params, const Tensor& input, const OptionalString& variant) {
  launch_beside(input, [&](const ScratchAllocator& allocate, const arch::Stream& stream) {
    launch_matmul(params, variant, allocate, stream);
  });
}

void run_dense(MatmulParams params, const Tensor& input, const OptionalString& variant) {
  STD_TORCH_CHECK(input.size(0) == params.rows, "input has ", input.size(0), " rows, but output has ",
                  params.rows);
  params.routing.routes_per_input_row = 1;
  run(params, input, variant);
}

void weight_only_matmul(Tensor& output, const Tensor& input, const std::string& format,
                        const Tensor& weight, const OptionalTensor& scales,
                        const OptionalTensor& zeros, int64_t group_size, const OptionalTensor& bias,
                        const OptionalString& variant) {
  run_dense(describe(output, input, format, weight, scales, zeros, group_size, bias, {}), input,
            variant);
}

#ifdef LONGTAIL_FAMILY_GCN
void few_row_matmul(Tensor& output, const Tensor& input, const Tensor& weight,
                    const OptionalTensor& bias, const OptionalString& variant) {
  // The others write columns in pairs.
  STD_TORCH_CHECK(!variant || variant->starts_with("fp16_few_rows"),
                  "variant must begin with fp16_few_rows, unlike ", *variant);
  const MatmulParams params = describe(output, input, "fp16", weight, {}, {}, 0, bias, {}, 1);
  STD_TORCH_CHECK(params.rows <= kMaxFewRows, "output must have at most ", kMaxFewRows,
                  " rows, not ", params.rows);
  run_dense(params, input, variant);
}
#endif

int64_t sorted_routes_size(int64_t routes, int64_t experts) {
  return sorted_words(to_int(routes, "the number of routes"), to_int(experts, "experts"));
}

void sort_routes(Tensor& sorted_routes, const Tensor& expert_ids, int64_t experts) {
  const int32_t* ids = contiguous<int32_t>("expert_ids", expert_ids, expert_ids, ScalarType::Int, {},
                                           {kAnySize, kAnySize});
  contiguous<int32_t>("sorted_routes", sorted_routes, expert_ids, ScalarType::Int, {},
                      {sorted_routes_size(expert_ids.numel(), experts)});
  launch_sort(static_cast<int32_t*>(sorted_routes.data_ptr()), ids, int(expert_ids.numel()),
              int(experts), DeviceScope(expert_ids).stream);
}

void expert_matmul(Tensor& output, const Tensor& input, const std::string& format,
                   const Tensor& weight, const OptionalTensor& scales, const OptionalTensor& zeros,
                   int64_t group_size, const Tensor& expert_ids, const OptionalTensor& route_weights,
                   const OptionalTensor& bias, const OptionalTensor& sorted_routes,
                   const OptionalString& variant) {
  STD_TORCH_CHECK(weight.dim() > 0 && weight.size(0) > 0, "weight must have an expert");
  MatmulParams params =
      describe(output, input, format, weight, scales, zeros, group_size, bias, weight.size(0));
  Routing& routing = params.routing;
  routing.experts = to_int(weight.size(0), "the number of experts");
  routing.expert_ids = contiguous<int32_t>("expert_ids", expert_ids, input, ScalarType::Int, {},
                                           {kAnySize, kAnySize});
  const int64_t tokens = expert_ids.size(0), top_k = expert_ids.size(1);
  STD_TORCH_CHECK(params.rows == tokens * top_k, "output must have a row for each of the ",
                  tokens * top_k, " routes, not ", params.rows);
  STD_TORCH_CHECK(input.size(0) == tokens || input.size(0) == params.rows,
                  "input must have a row for each token or each route, not ", input.size(0));
  routing.tokens = int(tokens);
  routing.routes_per_input_row = input.size(0) == tokens ? int(top_k) : 1;
  if (route_weights) {
    routing.weights = contiguous<float>("route_weights", *route_weights, input, ScalarType::Float, {},
                                        {tokens, top_k});
  }
  if (sorted_routes) {
    routing.sorted_routes = contiguous<int32_t>("sorted_routes", *sorted_routes, input,
                                                ScalarType::Int, {},
                                                {sorted_words(params.rows, routing.experts)});
  }
  run(params, input, variant);
}

void dequantize(Tensor& output, const std::string& format, const Tensor& weight,
                const Tensor& scales, const OptionalTensor& zeros, int64_t group_size) {
  STD_TORCH_CHECK(packing_of(format_named(format)), format, " weights are not quantized");
  const ScalarType type = activation_type(output, format);
  Half* values = matrix("output", output, output, type, kHalvesPerChunk);
  STD_TORCH_CHECK(output.is_contiguous(), "output must be contiguous");
  const Weights weights = describe_weights(output, format, weight, scales, zeros, group_size, {},
                                           output.size(0), output.size(1));
  if (weights.columns == 0) return;
  launch_dequantize(values, type == ScalarType::BFloat16, weights, DeviceScope(output).stream);
}

std::string default_matmul_variant(const Tensor& peer, const std::string& format, int64_t rows,
                                   int64_t columns, int64_t inner, int64_t experts, int64_t top_k,
                                   bool bfloat16) {
  STD_TORCH_CHECK((experts > 0) == (top_k > 0), "experts and top_k must be given together");
  MatmulParams params{};
  params.is_bfloat16 = bfloat16;
  params.routing.tokens = to_int(rows, "rows");
  params.routing.experts = to_int(experts, "experts");
  params.rows = to_int(rows * std::max(to_int(top_k, "top_k"), 1), "the number of routes");
  STD_TORCH_CHECK(inner > 0, "inner must be positive, not ", inner);
  params.weights.format = format_named(format);
  params.weights.columns = to_int(columns, "columns");
  params.weights.inner = to_int(inner, "inner");
  return default_variant_name(params, DeviceScope(peer).stream);
}

std::vector<std::string> matmul_variants(const std::string& format, bool bfloat16) {
  return variant_names(format_named(format), bfloat16);
}

std::vector<int64_t> matmul_tile(const std::string& format, const std::string& variant) {
  const BlockTile tile = tile_of(format_named(format), variant);
  std::vector<int64_t> sizes{tile.rows, tile.columns, tile.inner, tile.min_split_inner};
  sizes.insert(sizes.end(), tile.fewer_rows, std::ranges::find(tile.fewer_rows, 0));
  return sizes;
}

}  // namespace

#define LONGTAIL_MATMUL_ARGUMENTS                                                \
  "Tensor(a!) output, Tensor input, str format, Tensor weight, Tensor? scales, " \
  "Tensor? zeros, int group_size"

STABLE_TORCH_LIBRARY_FRAGMENT(longtail, library) {
  library.def("weight_only_matmul(" LONGTAIL_MATMUL_ARGUMENTS
              ", Tensor? bias=None, str? variant=None) -> ()");
  library.def("expert_matmul(" LONGTAIL_MATMUL_ARGUMENTS
              ", Tensor expert_ids, Tensor? route_weights=None, Tensor? bias=None, "
              "Tensor? sorted_routes=None, str? variant=None) -> ()");
  library.def("sort_routes(Tensor(a!) sorted_routes, Tensor expert_ids, int experts) -> ()");
  library.def("sorted_routes_size(int routes, int experts) -> int");
  library.def(
      "dequantize(Tensor(a!) output, str format, Tensor weight, Tensor scales, Tensor? zeros, "
      "int group_size) -> ()");
  library.def(
      "default_matmul_variant(Tensor peer, str format, int rows, int columns, int inner, "
      "int experts=0, int top_k=0, bool bfloat16=False) -> str");
  library.def("matmul_variants(str format, bool bfloat16=False) -> str[]");
  library.def("matmul_tile(str format, str variant) -> int[]");
#ifdef LONGTAIL_FAMILY_GCN
  library.def(
      "few_row_matmul(Tensor(a!) output, Tensor input, Tensor weight, Tensor? bias=None, "
      "str? variant=None) -> ()");
#endif
}

LONGTAIL_REGISTER_KERNELS(library) {
  library.impl("weight_only_matmul", TORCH_BOX(&weight_only_matmul));
  library.impl("expert_matmul", TORCH_BOX(&expert_matmul));
  library.impl("sort_routes", TORCH_BOX(&sort_routes));
  library.impl("dequantize", TORCH_BOX(&dequantize));
  library.impl("default_matmul_variant", TORCH_BOX(&default_matmul_variant));
#ifdef LONGTAIL_FAMILY_GCN
  library.impl("few_row_matmul", TORCH_BOX(&few_row_matmul));
#endif
}

LONGTAIL_REGISTER_QUERIES(library) {
  library.impl("matmul_variants", TORCH_BOX(&matmul_variants));
  library.impl("sorted_routes_size", TORCH_BOX(&sorted_routes_size));
  library.impl("matmul_tile", TORCH_BOX(&matmul_tile));
}

}  // namespace longtail::ops
