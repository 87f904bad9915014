"""Replace a layer's loaded tensors by what the kernels read."""

import torch

from vllm.longtail.kernels.packing import PackedWeights, pack
from vllm.longtail.quant import formats, headroom
from vllm.longtail.quant.shard import Shard
from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled
from vllm.model_executor.utils import refill_derived, replace_parameter

Tensors = dict[str, torch.Tensor]

# Experts are packed this many values at a time, to bound the temporaries.
_VALUES_AT_ONCE = 1 << 26
_GAIN = "largest_gain"


def repack(
    layer: torch.nn.Module, shard: Shard, dtype: torch.dtype, prefix: str = ""
) -> None:
    """`dtype` is that of the activations."""
    layout = shard.scheme.format
    names = [layout.weight, layout.scales, layout.zeros, layout.global_scale]
    names += [layout.group_ids] * shard.scheme.is_ordered
    stored = {name: getattr(layer, prefix + name).data for name in names if name}
    if stored[layout.weight].dim() == 2:
        packed = _pack(shard, stored)
    else:
        step = max(1, _VALUES_AT_ONCE // (shard.outputs * shard.inputs))
        parts = [
            _pack(shard, {name: each[at : at + step] for name, each in stored.items()})
            for at in range(0, len(stored[layout.weight]), step)
        ]
        packed = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    gain = None if dtype == torch.float16 else packed[_GAIN].max()
    refill_derived(layer, prefix + _GAIN, gain)
    for name in stored:
        parameter = getattr(layer, prefix + name)
        tensor = packed.get(name, parameter.new_empty(0))
        # Upstream keeps a parameter's larger storage. Only a direct reload needs it.
        if tensor.nbytes < parameter.nbytes and not direct_reload_enabled():
            parameter.data = parameter.new_empty(0)
        replace_parameter(layer, prefix + name, tensor)


def packed_weights(
    layer: torch.nn.Module, shard: Shard, prefix: str = ""
) -> PackedWeights:
    scheme, layout = shard.scheme, shard.scheme.format
    return PackedWeights(
        getattr(layer, prefix + layout.weight),
        getattr(layer, prefix + layout.scales),
        getattr(layer, f"{prefix}{layout.zeros}") if scheme.has_zero_points else None,
    )


def input_orders(
    layer: torch.nn.Module, shard: Shard, prefix: str = ""
) -> torch.Tensor | None:
    """[..., fused matrix, inputs]: which input each packed column multiplies."""
    scheme = shard.scheme
    name = prefix + scheme.format.group_ids
    return getattr(layer, name) if scheme.is_ordered else None


def has_one_order(orders: torch.Tensor) -> bool:
    """Fused matrices see the same activations, so this is all but always so."""
    return bool((orders == orders[..., :1, :]).all())


def _pack(shard: Shard, stored: Tensors) -> Tensors:
    scheme, layout = shard.scheme, shard.scheme.format
    scales = formats.read_scales(scheme, stored[layout.scales])
    global_scales = stored[layout.global_scale] if layout.global_scale else None
    true_scales = scales if global_scales is None else scales * global_scales
    if true_scales.isnan().any():
        names = " or ".join(filter(None, (layout.scales, layout.global_scale)))
        raise ValueError(
            f"{shard.name} has missing or NaN scales ({names}). If the checkpoint "
            "leaves this layer unquantized, list it as such in the "
            "quantization_config of config.json. Otherwise download it again."
        )
    result = {_GAIN: headroom.largest_gain(shard, true_scales)[None]}
    codes = formats.read_codes(scheme, stored[layout.weight])
    if scheme.is_ordered:
        orders = result[layout.group_ids] = _orders(shard, stored[layout.group_ids])
        codes = _in_order(shard, codes, orders)
    zeros = _zero_points(shard, stored[layout.zeros]) if layout.zeros else None
    by_output = None if global_scales is None else global_scales[..., 0]
    packed = pack(codes, scales, zeros, scheme.kernel_format, by_output)
    result |= {layout.weight: packed.weight, layout.scales: packed.scales}
    if layout.zeros and packed.zeros is not None:
        result[layout.zeros] = packed.zeros
    return result


def _orders(shard: Shard, group_ids: torch.Tensor) -> torch.Tensor:
    """Ids that nothing loaded are all 0, which leaves the inputs as they are."""
    ids, orders = group_ids.sort(stable=True)
    size = shard.scheme.group_size or shard.inputs
    is_whole = ids == torch.arange(shard.inputs, device=ids.device) // size
    if not (is_whole.all(-1) | (ids == 0).all(-1)).all():
        raise ValueError(
            f"{shard.name} has a {shard.scheme.format.group_ids} that does not put "
            f"{size} inputs in each group. Correct the group size in config.json, or "
            "download the checkpoint again."
        )
    return orders.int()


def _in_order(shard: Shard, codes: torch.Tensor, orders: torch.Tensor) -> torch.Tensor:
    matrices = codes.split(list(shard.output_sizes), dim=-2)
    pairs = zip(matrices, orders.split(1, dim=-2), strict=True)
    return torch.cat([m.gather(-1, order.expand_as(m)) for m, order in pairs], dim=-2)


def _zero_points(shard: Shard, stored: torch.Tensor) -> torch.Tensor | None:
    if formats.has_lost_zeros(shard.scheme, stored):
        raise ValueError(
            f"{shard.name} has a zero point of 0, and AutoGPTQ's way of packing that "
            "has overwritten its neighbours in qzeros. Use a checkpoint from "
            "GPTQModel, or a symmetric one."
        )
    points = formats.read_zeros(shard.scheme, stored)
    if not shard.scheme.is_symmetric:
        return points
    # Like upstream we take the middle code, since writers disagree on how to store it.
    # Zero points that vary, though, mean that the config is wrong.
    loaded = points[points > 1]  # not padding, or those of a dummy load
    if loaded.numel() and loaded.min() != loaded.max():
        raise ValueError(
            f"{shard.name} has zero points, but its quantization_config calls it "
            'symmetric. Set "sym": false in config.json.'
        )
    return None
