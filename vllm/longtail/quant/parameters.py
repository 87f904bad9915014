"""A layer's parameters as the checkpoint has them, and the loaders that fill them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from vllm.longtail.quant import formats
from vllm.longtail.quant.shard import Shard
from vllm.model_executor.utils import set_weight_attrs

Loader = Callable[..., Any]
Conversion = Callable[[Shard, torch.Tensor], torch.Tensor]

# Upstream warns of a tensor whose parameter has another dtype.
_IGNORED_DTYPES = {"shape": torch.int64, "idx": torch.int32, "point": torch.int8}


@dataclass(frozen=True)
class Placeholder:
    """A tensor that waits for the checkpoint's."""

    data: torch.Tensor
    loader: Loader
    packed_along: int | None = None
    attributes: dict[str, Any] = field(default_factory=dict)


def placeholders(shard: Shard, loader: Loader, *experts: int) -> dict[str, Placeholder]:
    """The layer's matrices, by their names in the checkpoint."""
    scheme, layout = shard.scheme, shard.scheme.format

    def placeholder(
        columns: int,
        dtype: torch.dtype,
        convert: Conversion,
        along: int | None = None,
        dummy_value: float | None = None,
    ) -> Placeholder:
        shape = [shard.outputs, columns]
        if along is not None:
            shape[along] //= scheme.values_per_element
        if layout.is_transposed:
            shape.reverse()

        @functools.wraps(loader)
        def load(param: Any, loaded_weight: Any, *args: Any, **kwargs: Any) -> Any:
            return loader(param, convert(shard, loaded_weight), *args, **kwargs)

        data = torch.zeros(*experts, *shape, dtype=dtype)
        return Placeholder(data, load, along, {"dummy_weight_value": dummy_value})

    scales = placeholder(shard.groups, scheme.scale_dtype, _scales)
    if scales.data.is_floating_point():
        scales.data.fill_(torch.nan)  # so that a scale which nothing loads is noticed
    weight = placeholder(shard.inputs, layout.dtype, _codes, layout.packed_along)
    result = {layout.weight: weight, layout.scales: scales}
    if layout.zeros:
        along = formats.OUTPUTS if scheme.is_in_words else None
        result[layout.zeros] = placeholder(
            shard.groups, layout.dtype, Shard.expand_groups, along, dummy_value=0
        )
    if layout.global_scale:
        result[layout.global_scale] = placeholder(1, torch.float32, _global_scale)
        result[layout.global_scale].data.fill_(torch.nan)
        scales.attributes["dummy_weight_value"] = 1
    return result


def group_ids(shard: Shard, *experts: int) -> torch.Tensor:
    """Room for those of each matrix that the layer fuses."""
    shape = *experts, len(shard.output_sizes), shard.inputs
    return torch.zeros(shape, dtype=torch.int32)


def _codes(shard: Shard, stored: torch.Tensor) -> torch.Tensor:
    layout = shard.scheme.format
    # A copy would convert the values, and the scales would then apply to them.
    if stored.dtype != layout.dtype:
        raise _contradiction(shard, f"is stored as {stored.dtype}", layout.dtype)
    if not layout.is_packed_on_load:
        return stored
    if not stored.is_meta and (stored.min() < -8 or stored.max() > 7):
        raise _contradiction(shard, "has weights of 8 bits", "4")
    return formats.two_to_a_byte(stored)


def _scales(shard: Shard, stored: torch.Tensor) -> torch.Tensor:
    scheme = shard.scheme
    if scheme.is_float4:
        if stored.itemsize != 1:
            found = f"has scales of {stored.dtype}"
            raise _contradiction(shard, found, scheme.scale_dtype)
        return shard.expand_groups(stored.view(torch.uint8)).view(scheme.scale_dtype)
    if not scheme.is_in_words:
        stored = formats.as_numbers(stored) * scheme.format.scale_factor
    return shard.expand_groups(stored)


def _global_scale(shard: Shard, stored: torch.Tensor) -> torch.Tensor:
    divides = shard.scheme.format.divides_by_global_scale
    return shard.expand_global_scale(1 / stored.float() if divides else stored)


def _contradiction(shard: Shard, found: str, meant: object) -> ValueError:
    return ValueError(
        f"{shard.name} {found}, but its quantization_config means {meant}. If the "
        "checkpoint leaves this layer unquantized, list it as such there. Otherwise "
        "use another quantization of this model."
    )


def accept_ignored(layer: torch.nn.Module, shard: Shard, prefix: str = "") -> None:
    """Give the tensors that we have no use for somewhere to go."""
    for name in shard.scheme.ignored:
        dtype = _IGNORED_DTYPES.get(name.rpartition("_")[2], torch.float32)
        layer.register_parameter(prefix + name, loading_only(_discard, dtype))


def loading_only(loader: Loader, dtype: torch.dtype) -> torch.nn.Parameter:
    """A parameter that holds nothing."""
    parameter = torch.nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
    set_weight_attrs(parameter, {"weight_loader": loader})
    return parameter


def _discard(param: Any, loaded_weight: Any, *args: Any, **kwargs: Any) -> bool:
    return True
