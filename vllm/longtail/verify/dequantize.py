"""The matrices that a quantized checkpoint stands for.

transformers needs a further package and a newer card for most formats. This shares no
arithmetic with the engine's loaders, so that a mistake in one shows against the other.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from vllm.longtail.quant.settings import first_problem

from .lazy import LazyTensor
from .verdict import CannotCompare

Tensors = Mapping[str, torch.Tensor]
Config = Mapping[str, Any]

_LAYOUTS = {
    "awq": ("version", {"gemm", "exllama", "ipex"}),
    "gptq": ("checkpoint_format", {"gptq", "gptq_v2"}),
    "fp8": ("fmt", {"e4m3"}),
    "compressed-tensors": (
        "format",
        {"pack-quantized", "float-quantized", "int-quantized", "naive-quantized"}
        | {"mixed-precision"},
    ),
}
_SCALES = ("scales", "weight_scale", "weight_scale_inv")
_PARTS = (
    *_SCALES,
    *("qweight", "qzeros", "g_idx", "weight", "weight_packed", "weight_shape"),
    *("weight_zero_point", "weight_g_idx", "input_scale", "input_zero_point"),
)
# Of the eight outputs in one of AWQ's words, the place of each.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def dequantized(tensors: Tensors, config: Config) -> dict[str, torch.Tensor]:
    """`tensors`, with one `weight` in place of each quantized layer's parts."""
    method = _method(config)
    result = dict(tensors)
    shape: Sequence[int]
    for name in tensors:
        layer, _, suffix = name.rpartition(".")
        if suffix not in _SCALES:
            continue
        parts = {
            p: result.pop(f"{layer}.{p}") for p in _PARTS if f"{layer}.{p}" in result
        }
        if method == "awq":
            shape, read = (len(parts[suffix].T), len(parts["qweight"])), _awq
        elif method == "gptq":
            shape, read = (len(parts[suffix].T), _gptq_inputs(parts)), _gptq
        elif "weight_shape" in parts:
            shape, read = parts["weight_shape"].tolist(), _packed
        elif "weight" in parts and parts["weight"].dim() == 2:
            shape, read = parts["weight"].shape, _plain
        else:
            raise CannotCompare(f"there is no reference for the format of {layer}")
        result[f"{layer}.weight"] = LazyTensor(shape, partial(read, parts, config))
    return result


def _method(config: Config) -> str:
    method = str(config.get("quant_method")).lower()
    if method not in _LAYOUTS:
        raise CannotCompare(f"there is no reference for {method} checkpoints")
    if fault := first_problem(config):
        raise CannotCompare(f"there is no reference: the {fault}")
    key, known = _LAYOUTS[method]
    if (layout := config.get(key)) and str(layout).lower() not in known:
        raise CannotCompare(f"there is no reference for {method}'s {key} {layout}")
    for key in ("transform_config", "sparsity_config"):
        if config.get(key):
            raise CannotCompare(f"there is no reference for a {key}")
    return method


def _unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """[..., word, value], from the lowest bits up."""
    if 32 % bits:
        raise CannotCompare(f"there is no reference for weights of {bits} bits")
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    return (words.unsqueeze(-1) >> shifts) & (2**bits - 1)


def _awq(parts: Tensors, config: Config) -> torch.Tensor:
    codes, zeros = (
        _unpack(parts[name], 4)[..., _AWQ_PLACES].flatten(1).T
        for name in ("qweight", "qzeros")
    )
    return _scaled(codes, parts["scales"].T, zeros, None, config)


def _gptq_bits(parts: Tensors) -> int:
    return 32 * parts["qzeros"].size(1) // parts["scales"].size(1)


def _gptq_inputs(parts: Tensors) -> int:
    return 32 * len(parts["qweight"]) // _gptq_bits(parts)


def _gptq(parts: Tensors, config: Config) -> torch.Tensor:
    bits, zeros = _gptq_bits(parts), parts["qzeros"]
    if config.get("checkpoint_format", config.get("format")) != "gptq_v2":
        # The first version subtracts a word of ones from each word of zero points.
        zeros = zeros + sum(1 << shift for shift in range(0, 32, bits))
    codes = _unpack(parts["qweight"].T, bits).flatten(1)
    zeros = _unpack(zeros, bits).flatten(1).T
    groups = parts.get("g_idx") if config.get("desc_act") else None
    return _scaled(codes, parts["scales"].T, zeros, groups, config)


def _packed(parts: Tensors, config: Config) -> torch.Tensor:
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    words, scales = parts["weight_packed"], parts["weight_scale"]
    shape = torch.Size(parts["weight_shape"].tolist())
    bits = 32 * words.size(1) // shape[1]
    if (zeros := parts.get("weight_zero_point")) is not None:
        zeros = unpack_from_int32(zeros, bits, scales.shape, packed_dim=0)
    codes = unpack_from_int32(words, bits, shape)
    return _scaled(codes, scales, zeros, parts.get("weight_g_idx"), config)


def _plain(parts: Tensors, config: Config) -> torch.Tensor:
    scales = next(parts[name] for name in _SCALES if name in parts)
    if scales.dtype == torch.uint8:  # ue8m0
        scales = torch.exp2(scales.float() - 127)
    zeros, groups = parts.get("weight_zero_point"), parts.get("weight_g_idx")
    return _scaled(parts["weight"], scales, zeros, groups, config)


def _scaled(
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    groups: torch.Tensor | None,
    config: Config,
) -> torch.Tensor:
    """All are [outputs, inputs], where one scale may stand for a block of either."""

    def spread(values: torch.Tensor) -> torch.Tensor:
        grid = values.float().reshape(len(values) if values.dim() else 1, -1)
        rows, columns = map(partial(_block_of_each, config), codes.shape, grid.shape)
        return grid[rows][:, columns if groups is None else groups.long()]

    matrix = codes.float() if zeros is None else codes.float() - spread(zeros)
    return (matrix * spread(scales)).contiguous()


def _block_of_each(config: Config, length: int, blocks: int) -> torch.Tensor:
    # The last block may be short, so the shapes alone do not give the size.
    for size in (1, length, *_stated_sizes(config)):
        if size > 0 and -(-length // size) == blocks:
            return torch.arange(length) // size
    raise CannotCompare(
        f"no group size in config.json gives {blocks} scales to {length} weights"
    )


def _stated_sizes(config: Config) -> Iterator[int]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _stated_sizes(value)
        elif value and key in ("group_size", "q_group_size"):
            yield value
        elif value and key in ("block_structure", "weight_block_size"):
            yield from value
