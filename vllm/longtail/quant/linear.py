"""Quantized linear layers on the weight-only kernel."""

from typing import Any

import torch

from vllm.longtail import kernels
from vllm.longtail.quant import (
    backends,
    headroom,
    linear_op,  # noqa: F401
    parameters,
)
from vllm.longtail.quant.backends import refusal
from vllm.longtail.quant.formats import Scheme
from vllm.longtail.quant.shard import Shard, unsupported_group, unsupported_size
from vllm.model_executor.kernels.linear import MPLinearKernel, MPLinearLayerConfig
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.parameter import ModelWeightParameter, PackedvLLMParameter
from vllm.model_executor.utils import refill_derived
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
        kernels.load(backends.family())

    @classmethod
    def get_min_capability(cls) -> int:
        return 70

    @classmethod
    def can_implement(cls, c: MPLinearLayerConfig) -> tuple[bool, str | None]:
        inputs, outputs = c.partition_weight_shape
        group_size = None if c.group_size == -1 else c.group_size
        if c.act_type not in (torch.float16, torch.float32, *backends.scaled_dtypes()):
            return False, f"its activations are {c.act_type}. Pass --dtype float16"
        reason = unsupported_size(inputs, outputs) or unsupported_group(
            group_size, inputs, c.full_weight_shape[0]
        )
        return reason is None, reason

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        if self.config.act_type != torch.float16:
            gain = headroom.largest_gain(self.shard, getattr(layer, self.w_s_name).data)
            refill_derived(layer, "largest_gain", gain)
        parameters.repack(layer, self.shard)

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        rows = x.reshape(-1, x.size(-1))
        if self.config.act_type == torch.float16:
            output = self._multiply(layer, rows, bias)
        else:
            factors = headroom.row_factors(rows, layer.largest_gain)
            output = self._multiply(layer, (rows / factors).half(), None) * factors
            if bias is not None:
                output = output + bias
            output = output.to(x.dtype)
        return output.view(*x.shape[:-1], self.outputs)

    def _multiply(
        self, layer: torch.nn.Module, rows: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        packed = parameters.packed_weights(layer, self.shard)
        weights = self.format, packed.weight, packed.scales, packed.zeros
        return torch.ops.vllm.weight_only_linear(
            rows, self.outputs, *weights, self.group_size, bias
        )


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
        )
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
            layer.register_parameter(name, self._parameter(placeholder))
        parameters.accept_ignored(layer, shard)
        # Upstream reads this to recover a layer's weights, for latent attention.
        layer.input_size_per_partition = shard.inputs

    def _parameter(self, placeholder: parameters.Placeholder) -> torch.nn.Parameter:
        dims = (1, 0) if self.scheme.format.is_transposed else (0, 1)
        common = {
            "data": placeholder.data,
            "weight_loader": placeholder.loader,
            "output_dim": dims[0],
            "input_dim": dims[1],
        }
        if placeholder.packed_along is None:
            return ModelWeightParameter(**common)
        return PackedvLLMParameter(
            packed_dim=dims[placeholder.packed_along],
            packed_factor=self.scheme.values_per_word,
            **common,
        )

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        self.kernel.process_weights_after_loading(layer)

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return self.kernel.apply_weights(layer, x, bias)


def _weight_type(scheme: Scheme) -> ScalarType:
    if scheme.is_float8:
        return scalar_types.float8_e4m3fn
    bias = 0 if scheme.has_zero_points else 1 << (scheme.bits - 1)
    return ScalarType.uint(scheme.bits, bias)
