"""Quantized linear layers on the weight-only kernel."""

import functools
import itertools
from typing import Any

import torch

from vllm.distributed import tensor_model_parallel_all_gather
from vllm.longtail import kernels
from vllm.longtail.kernels.packing import PANEL_COLUMNS
from vllm.longtail.kernels.variants import matmul_variants
from vllm.longtail.quant import (
    backends,
    headroom,
    linear_op,  # noqa: F401
    parameters,
    repacking,
)
from vllm.longtail.quant.backends import refusal
from vllm.longtail.quant.formats import Scheme
from vllm.longtail.quant.shard import Shard, unsupported_size
from vllm.model_executor.kernels.linear import MPLinearKernel, MPLinearLayerConfig
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.parameter import (
    ModelWeightParameter,
    PackedvLLMParameter,
    PerTensorScaleParameter,
)
from vllm.model_executor.utils import set_weight_attrs
from vllm.scalar_type import ScalarType, scalar_types


class WeightOnlyKernel(MPLinearKernel):
    """Not registered with `choose_mp_linear_kernel`: upstream's methods ask for Marlin
    before they choose, and their parameters cannot hold a group that a shard cuts."""

    def __init__(self, config: MPLinearLayerConfig, shard: Shard) -> None:
        layout = shard.scheme.format
        super().__init__(config, layout.weight, layout.scales, layout.zeros)
        self.shard = shard
        # Plain attributes, so that torch.compile has nothing to trace.
        self.outputs, self.group_size = shard.outputs, shard.group_size
        self.format = shard.scheme.kernel_format
        # Under activation order, the outputs of each product. Known once it has loaded.
        self.spans: list[tuple[int, int]] = []
        kernels.load(backends.family())
        # Outside the op, torch.compile can fuse the scaling with its neighbours.
        self.scales_rows = not matmul_variants(self.format, config.act_type)

    @classmethod
    def get_min_capability(cls) -> int:
        return 70

    @classmethod
    def can_implement(cls, c: MPLinearLayerConfig) -> tuple[bool, str | None]:
        if c.act_type not in (torch.float16, torch.float32, *backends.scaled_dtypes()):
            return False, f"its activations are {c.act_type}. Pass --dtype float16"
        reason = unsupported_size(*c.partition_weight_shape)
        return reason is None, reason

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        repacking.repack(layer, self.shard, self.config.act_type)
        if (orders := repacking.input_orders(layer, self.shard)) is not None:
            self._plan_products(repacking.has_one_order(orders))

    def _plan_products(self, has_one_order: bool) -> None:
        if has_one_order:
            self.spans = self.spans or [(0, self.outputs)]
            return
        ends = [0, *itertools.accumulate(self.shard.output_sizes)]
        problem = "its fused matrices have different activation orders"
        if len(self.spans) == 1:
            reason = f"{problem}, unlike those that it started with. Start again"
            raise refusal(self.shard.name, f"{reason} from this checkpoint")
        if any(end % PANEL_COLUMNS for end in ends[:-1]):
            reason = f"{problem}, and sides that are not multiples of {PANEL_COLUMNS}"
            raise refusal(self.shard.name, f"{reason}. Lower --tensor-parallel-size")
        self.spans = list(itertools.pairwise(ends))

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        rows = x.reshape(-1, x.size(-1))
        if self.shard.is_split_by_outputs:
            output = self._multiply_all_inputs(layer, rows, bias)
        else:
            output = self._multiply(layer, rows, bias)
        return output.view(*x.shape[:-1], output.size(1))

    def _multiply_all_inputs(
        self, layer: Any, rows: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """The other ranks' outputs are zeros, for the layer's all-reduce to fill."""
        own = self._multiply(layer, tensor_model_parallel_all_gather(rows), None)
        before = layer.tp_rank * self.outputs
        after = self.shard.all_outputs - before - self.outputs
        output = torch.nn.functional.pad(own, (before, after))
        return output if bias is None else output + bias

    def _multiply(
        self, layer: Any, rows: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        if not self.scales_rows:
            return self._multiply_packed(layer, rows, bias)
        return headroom.linear(
            lambda halves: self._multiply_packed(layer, halves, None),
            *(rows, layer.largest_gain, bias),
        )

    def _multiply_packed(
        self, layer: Any, rows: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        packed = repacking.packed_weights(layer, self.shard)
        weights = packed.weight, packed.scales, packed.zeros
        multiply, size = torch.ops.vllm.weight_only_linear, self.group_size
        gain = layer.largest_gain
        if (orders := repacking.input_orders(layer, self.shard)) is None:
            return multiply(rows, self.outputs, self.format, *weights, size, bias, gain)
        products = []
        for index, (first, end) in enumerate(self.spans):
            panels = slice(first // PANEL_COLUMNS, -(-end // PANEL_COLUMNS))
            products.append(
                multiply(
                    *(rows.index_select(1, orders[index]), end - first, self.format),
                    *(None if each is None else each[panels] for each in weights),
                    *(size, None if bias is None else bias[first:end], gain),
                )
            )
        return torch.cat(products, dim=1) if len(products) > 1 else products[0]


@register_weight_loader_v2_supported_method
class WeightOnlyLinearMethod(LinearMethodBase):
    def __init__(self, scheme: Scheme, name: str) -> None:
        self.scheme, self.name = scheme, name

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        shard = Shard(
            self.name,
            self.scheme,
            tuple(output_partition_sizes),
            input_size_per_partition,
            # An output head is padded beyond the checkpoint's vocabulary.
            getattr(layer, "org_vocab_size", output_size),
            input_size,
        ).with_whole_groups()
        config = MPLinearLayerConfig(
            full_weight_shape=(input_size, output_size),
            partition_weight_shape=(shard.inputs, shard.outputs),
            weight_type=_weight_type(self.scheme),
            act_type=params_dtype,
            group_size=self.scheme.group_size or -1,
            zero_points=self.scheme.has_zero_points,
        )
        if (
            reason := WeightOnlyKernel.can_implement(config)[1]
            or shard.unsupported_reason()
            or backends.failure(self.scheme.kernel_format)
        ):
            raise refusal(self.name, reason)
        # Upstream's loader pads an output head along the first dimension only.
        if self.scheme.format.is_transposed and shard.all_outputs != output_size:
            raise refusal(
                self.name,
                f"its vocabulary of {shard.all_outputs} needs padding, which an AWQ "
                "or GPTQ output head cannot have. Use a checkpoint with an unquantized "
                "output head",
            )
        self.kernel = WeightOnlyKernel(config, shard)
        loader = extra_weight_attrs["weight_loader"]
        for name, placeholder in parameters.placeholders(shard, loader).items():
            layer.register_parameter(name, _parameter(shard, placeholder))
        if self.scheme.is_ordered:
            name = self.scheme.format.group_ids
            layer.register_parameter(name, _group_ids(shard, loader))
        parameters.accept_ignored(layer, shard)
        # Upstream reads this to recover a layer's weights, for latent attention.
        layer.input_size_per_partition = input_size_per_partition

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        self.kernel.process_weights_after_loading(layer)

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return self.kernel.apply_weights(layer, x, bias)


def _parameter(shard: Shard, placeholder: parameters.Placeholder) -> torch.nn.Parameter:
    dims = (1, 0) if shard.scheme.format.is_transposed else (0, 1)
    common = {
        "data": placeholder.data,
        "weight_loader": placeholder.loader,
        "output_dim": dims[0],
        # A row-parallel layer's loader cuts this side.
        "input_dim": dims[0] if shard.is_split_by_outputs else dims[1],
    }
    if placeholder.packed_along is None:
        parameter = ModelWeightParameter(**common)
    else:
        parameter = PackedvLLMParameter(
            packed_dim=dims[placeholder.packed_along],
            packed_factor=shard.scheme.values_per_element,
            **common,
        )
    set_weight_attrs(parameter, placeholder.attributes)
    return parameter


def _group_ids(shard: Shard, loader: parameters.Loader) -> torch.nn.Parameter:
    """Upstream gives this class a row for each fused matrix, and never cuts a row."""

    @functools.wraps(loader)
    def load(param: Any, loaded_weight: Any, *args: Any, **kwargs: Any) -> Any:
        return loader(param, loaded_weight[None], *args, **kwargs)

    return PerTensorScaleParameter(data=parameters.group_ids(shard), weight_loader=load)


def _weight_type(scheme: Scheme) -> ScalarType:
    if scheme.is_float8:
        return scalar_types.float8_e4m3fn
    if scheme.is_float4:
        return scalar_types.float4_e2m1f
    bias = 0 if scheme.has_zero_points else 1 << (scheme.bits - 1)
    return ScalarType.uint(scheme.bits, bias)
