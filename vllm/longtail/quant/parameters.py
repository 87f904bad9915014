"""A layer's parameters: as the checkpoint has them, and then packed in their place."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from vllm.longtail.kernels.packing import PackedWeights, pack
from vllm.longtail.quant import formats
from vllm.longtail.quant.shard import Shard
from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled
from vllm.model_executor.utils import replace_parameter, set_weight_attrs

Loader = Callable[..., Any]

# Experts are packed this many values at a time, to bound the temporaries.
_VALUES_AT_ONCE = 1 << 26


@dataclass(frozen=True)
class Placeholder:
    """A tensor that waits for the checkpoint's."""

    data: torch.Tensor
    loader: Loader
    packed_along: int | None


def placeholders(shard: Shard, loader: Loader, *experts: int) -> dict[str, Placeholder]:
    """The layer's tensors, by their names in the checkpoint."""
    scheme, layout = shard.scheme, shard.scheme.format

    def placeholder(
        columns: int, dtype: torch.dtype, load: Loader, along: int | None = None
    ) -> Placeholder:
        shape = [shard.outputs, columns]
        if along is not None:
            shape[along] //= scheme.values_per_word
        if layout.is_transposed:
            shape.reverse()
        return Placeholder(torch.zeros(*experts, *shape, dtype=dtype), load, along)

    @functools.wraps(loader)
    def expanding(param: Any, loaded_weight: Any, *args: Any, **kwargs: Any) -> Any:
        return loader(param, shard.expand_groups(loaded_weight), *args, **kwargs)

    codes = torch.float8_e4m3fn if scheme.is_float8 else torch.int32

    @functools.wraps(loader)
    def same_type(param: Any, loaded_weight: Any, *args: Any, **kwargs: Any) -> Any:
        # A copy would convert the values, and the scales would then apply to them.
        if loaded_weight.dtype != codes:
            raise ValueError(
                f"{shard.name} is stored as {loaded_weight.dtype}, but its "
                f"quantization_config means {codes}. If the checkpoint leaves this "
                "layer unquantized, list it as such there. Otherwise use another "
                "quantization of this model."
            )
        return loader(param, loaded_weight, *args, **kwargs)

    scales = torch.float32 if scheme.is_float8 else torch.float16
    result = {
        layout.weight: placeholder(shard.inputs, codes, same_type, layout.packed_along),
        layout.scales: placeholder(shard.groups, scales, expanding),
    }
    # So that a scale which nothing loads is noticed.
    result[layout.scales].data.fill_(torch.nan)
    if layout.zeros:
        along = formats.OUTPUTS
        result[layout.zeros] = placeholder(shard.groups, torch.int32, expanding, along)
    return result


def accept_ignored(layer: torch.nn.Module, shard: Shard, prefix: str = "") -> None:
    """Give the tensors that we have no use for somewhere to go."""
    for name in shard.scheme.ignored:
        # Upstream warns of a tensor whose parameter has another dtype.
        dtype = torch.int64 if name == "weight_shape" else torch.float32
        parameter = torch.nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
        set_weight_attrs(parameter, {"weight_loader": _discard})
        layer.register_parameter(prefix + name, parameter)


def _discard(param: Any, loaded_weight: Any, *args: Any, **kwargs: Any) -> bool:
    return True


def repack(layer: torch.nn.Module, shard: Shard, prefix: str = "") -> None:
    """Replace the loaded tensors by what the kernels read."""
    layout = shard.scheme.format
    names = [prefix + n for n in (layout.weight, layout.scales, layout.zeros) if n]
    stored = [getattr(layer, name).data for name in names]
    if stored[0].dim() == 2:
        packed = _pack(shard, *stored)
    else:
        step = max(1, _VALUES_AT_ONCE // (shard.outputs * shard.inputs))
        batches = zip(*(tensor.split(step) for tensor in stored), strict=True)
        parts = [_pack(shard, *batch) for batch in batches]
        packed = [torch.cat(pieces) for pieces in zip(*parts, strict=True)]
    for name, tensor in zip(names, packed, strict=False):
        parameter = getattr(layer, name)
        # Upstream keeps a parameter's larger storage. Only a direct reload needs it.
        if tensor.nbytes < parameter.nbytes and not direct_reload_enabled():
            parameter.data = parameter.new_empty(0)
        replace_parameter(layer, name, tensor)


def _pack(
    shard: Shard,
    weight: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None = None,
) -> list[torch.Tensor]:
    scheme = shard.scheme
    if scales.isnan().any():
        raise ValueError(
            f"{shard.name} has missing or NaN scales ({scheme.format.scales}). If the "
            "checkpoint leaves this layer unquantized, list it as such in the "
            "quantization_config of config.json. Otherwise download it again."
        )
    if zeros is not None and formats.has_lost_zeros(scheme, zeros):
        raise ValueError(
            f"{shard.name} has a zero point of 0, and AutoGPTQ's way of packing that "
            "has overwritten its neighbours in qzeros. Use a checkpoint from "
            "GPTQModel, or a symmetric one."
        )
    points = None if zeros is None else formats.read_zeros(scheme, zeros)
    if points is not None and scheme.is_symmetric:
        _check_symmetric(shard, points)
        points = None
    packed = pack(
        formats.read_codes(scheme, weight),
        formats.read_scales(scheme, scales),
        points,
        scheme.kernel_format,
    )
    no_zeros = weight.new_empty(0, dtype=torch.uint8)
    kept_zeros = no_zeros if packed.zeros is None else packed.zeros
    return [packed.weight, packed.scales, kept_zeros]


def _check_symmetric(shard: Shard, points: torch.Tensor) -> None:
    """Like upstream we take the middle code, since writers disagree on how to store it.
    Zero points that vary, though, mean that the config is wrong."""
    loaded = points[points > 1]  # not padding, or those of a dummy load
    if loaded.numel() and loaded.min() != loaded.max():
        raise ValueError(
            f"{shard.name} has zero points, but its quantization_config calls it "
            'symmetric. Set "sym": false in config.json.'
        )


def packed_weights(
    layer: torch.nn.Module, shard: Shard, prefix: str = ""
) -> PackedWeights:
    scheme, layout = shard.scheme, shard.scheme.format
    return PackedWeights(
        getattr(layer, prefix + layout.weight),
        getattr(layer, prefix + layout.scales),
        getattr(layer, f"{prefix}{layout.zeros}") if scheme.has_zero_points else None,
    )
