"""A fused linear layer whose matrices are quantized differently, or not all of them.

Each matrix becomes a module of its own, which is packed, timed and reloaded as any
other layer is. The fused layer keeps only its bias, and passes the tensors on.
"""

import functools
from typing import Any

import torch

from vllm.longtail.quant import parameters
from vllm.longtail.quant.formats import Scheme
from vllm.longtail.quant.linear import WeightOnlyLinearMethod
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.parameter import PerTensorScaleParameter
from vllm.model_executor.utils import copy_weight_


class Part(torch.nn.Module):
    def __init__(self, name: str, scheme: Scheme | None, shards: range) -> None:
        super().__init__()
        self.prefix, self.shards, self.bias = name, shards, None
        self.quant_method = (
            WeightOnlyLinearMethod(scheme, name)
            if scheme
            else UnquantizedLinearMethod()
        )


@register_weight_loader_v2_supported_method
class MixedLinearMethod(LinearMethodBase):
    def __init__(self, schemes: dict[str, Scheme | None]) -> None:
        """By the names of the checkpoint's matrices, in the layer's order."""
        self.schemes = schemes

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *sizes_and_dtype: Any,
        **arguments: Any,
    ) -> None:
        sizes, loader = output_partition_sizes, arguments.pop("weight_loader")
        # The first matrix may be fused itself, as Qwen3.5's in_proj_qkv is.
        surplus = len(sizes) - len(self.schemes)
        layer.parts = torch.nn.ModuleList()
        for index, (name, scheme) in enumerate(self.schemes.items()):
            shards = range(index and index + surplus, index + surplus + 1)
            part = Part(name, scheme, shards)
            part.quant_method.create_weights(
                part,
                input_size_per_partition,
                sizes[shards.start : shards.stop],
                *sizes_and_dtype,
                weight_loader=_part_loader(loader, sizes, shards),
                **arguments,
            )
            layer.parts.append(part)
            for suffix, parameter in part.named_parameters():
                forward = functools.partial(_pass_on, layer, suffix)
                setattr(
                    layer, suffix, parameters.loading_only(forward, parameter.dtype)
                )
        # Or each tensor would reach its part twice. The bias is then loaded in place.
        layer._skip_layerwise_reload = True

    def apply(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        products = [part.quant_method.apply(part, x) for part in layer.parts]
        output = torch.cat(products, dim=-1)
        return output if bias is None else output + bias


def _pass_on(
    layer: Any, suffix: str, param: Any, loaded_weight: torch.Tensor, shard: Any = None
) -> None:
    ids = shard if isinstance(shard, tuple) else (shard,)
    for part in layer.parts:
        is_its_own = ids == layer.shard_ids[part.shards.start : part.shards.stop]
        if is_its_own and (target := getattr(part, suffix, None)) is not None:
            target.weight_loader(target, loaded_weight, shard)
            return
    raise ValueError(
        f"{layer.prefix} has a {suffix} for shard {shard}, which its "
        "quantization_config gives no place. Correct that layer's entry there."
    )


def _part_loader(
    loader: parameters.Loader, sizes: list[int], shards: range
) -> parameters.Loader:
    """Only the fused layer's loader knows this rank's share of a tensor. So that fills
    a temporary of the whole layer's size, and the part takes its slice."""

    def load(param: Any, loaded_weight: torch.Tensor, shard: Any) -> None:
        has_row_for_each = isinstance(param, PerTensorScaleParameter)
        units = [1] * len(sizes) if has_row_for_each else sizes
        dim = 0 if has_row_for_each else param.output_dim
        own, shape = sum(units[shards.start : shards.stop]), list(param.shape)
        start = shape[dim] * sum(units[: shards.start]) // own
        shape[dim] = shape[dim] * sum(units) // own
        whole = param.__new__(type(param), data=param.data.new_empty(shape))
        vars(whole).update(vars(param))
        loader(whole, loaded_weight, shard)
        copy_weight_(param.data, whole.data.narrow(dim, start, param.size(dim)))

    return load
