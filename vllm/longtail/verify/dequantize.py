"""The matrices that a quantized checkpoint stands for.

transformers needs a further package and a newer card for most formats. This shares no
arithmetic with the engine's loaders, so that a mistake in one shows against the other.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from vllm.longtail.quant.settings import first_problem

from .lazy import LazyTensor
from .verdict import CannotCompare

Tensors = Mapping[str, torch.Tensor]
Config = Mapping[str, Any]

_METHODS = (
    *("awq", "gptq", "auto-round", "fp8", "compressed-tensors", "modelopt", "mxfp4"),
    "slimquant_w4a8",
)
_COMPRESSIONS = (
    *("pack-quantized", "float-quantized", "int-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"),
)
_MODELOPT_ALGORITHMS = (
    *("FP8", "W8A16_FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "FP8_BLOCK_SCALES"),
    *("NVFP4", "W4A16_NVFP4", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"),
    "MIXED_PRECISION",
)
_SCALES = ("scales", "weight_scale", "weight_scale_inv")
_PARTS = (
    *_SCALES,
    *("qweight", "qzeros", "g_idx", "weight", "weight_packed", "weight_shape"),
    *("weight_zero_point", "weight_g_idx", "weight_scale_2", "weight_global_scale"),
    *("input_scale", "input_zero_point", "input_global_scale", "activation_scale"),
    *("k_scale", "v_scale"),
)
# A stack of experts is no module. Its parts have suffixes, which stand for these.
_PARTS_OF_STACKS = {
    "": "weight",
    "_blocks": "weight",
    "_scales": "weight_scale",
    "_scale": "weight_scale",
    "_scale_inv": "weight_scale",
    "_activation_scale": "input_scale",
    **{f".{part}": part for part in _PARTS},
    **{f"_{part}": part for part in ("weight_scale", "weight_scale_2", "input_scale")},
}
_STACK = re.compile(r"(.*\.experts\.(?:gate_up|up|down)_proj)(.*)")
# Of the eight outputs in one of AWQ's words, the place of each.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def dequantized(tensors: Tensors, config: Config) -> dict[str, torch.Tensor]:
    """`tensors`, with one `weight` in place of each quantized layer's parts."""
    config = {**config, "quant_method": _method(config)}
    result = dict(tensors)

    def take(names: Mapping[str, str]) -> Tensors:
        return {part: result.pop(n) for n, part in names.items() if n in result}

    for name in tensors:
        layer, _, suffix = name.rpartition(".")
        if stack := _STACK.fullmatch(name):
            if _PARTS_OF_STACKS.get(stack[2]) in _SCALES:
                parts = take({stack[1] + k: v for k, v in _PARTS_OF_STACKS.items()})
                result[stack[1]] = _experts(stack[1], parts, config)
        elif suffix in _SCALES:
            parts = take({f"{layer}.{part}": part for part in _PARTS})
            result[f"{layer}.weight"] = _matrix(layer, parts, config)
    for name, tensor in result.items():
        if (
            tensor.itemsize == 1
            and tensor.dim() > 1
            and name.endswith(("weight", "proj"))
        ):
            raise CannotCompare(f"{name} is quantized, and its scales were not found")
    return result


def _method(config: Config) -> str:
    # ModelOpt's own file names no method, and holds its fields one level down.
    fields = config.get("quantization", config)
    method = str(config.get("quant_method")).lower()
    if "quant_algo" in fields:
        method = "modelopt"
    if method not in _METHODS:
        raise CannotCompare(f"there is no reference for {method} checkpoints")
    if fault := first_problem(config):
        raise CannotCompare(f"there is no reference: the {fault}")
    for key, value, known in _choices(method, fields):
        if value and value not in known:
            raise CannotCompare(f"there is no reference for {method}'s {key} {value}")
    for key in ("transform_config", "sparsity_config"):
        if config.get(key):
            raise CannotCompare(f"there is no reference for a {key}")
    return method


def _choices(method: str, fields: Config) -> Iterator[tuple[str, Any, Sequence[str]]]:
    """Each field that names a layout, its value, and the values that are read here."""
    if method == "compressed-tensors":
        for each in (fields, *(fields.get("config_groups") or {}).values()):
            yield "format", each.get("format"), _COMPRESSIONS
    elif method == "auto-round":
        yield "data_type", fields.get("data_type"), ("int",)
    elif method == "modelopt":
        for each in (fields, *(fields.get("quantized_layers") or {}).values()):
            yield "quant_algo", str(each["quant_algo"]).upper(), _MODELOPT_ALGORITHMS
            yield "weight_scale_encoding", each.get("weight_scale_encoding"), ()


def _matrix(name: str, parts: Tensors, config: Config) -> LazyTensor:
    shape: Sequence[int]
    codes = parts.get("weight", parts.get("weight_packed"))
    if "qweight" in parts and _packing(config) == "awq":
        shape, read = (len(parts["scales"].T), len(parts["qweight"])), _awq
    elif "qweight" in parts:
        shape, read = (len(parts["scales"].T), _gptq_inputs(parts)), _gptq
    elif codes is None or codes.dim() != 2:
        raise CannotCompare(f"there is no reference for the format of {name}")
    elif codes.dtype == torch.uint8:
        shape, read = (len(codes), 2 * codes.size(1)), _float4
    elif config["quant_method"] == "slimquant_w4a8" and ".experts." in name:
        shape, read = (len(codes), 2 * codes.size(1)), _slimquant
    elif codes.dtype == torch.int32:
        shape, read = parts["weight_shape"].tolist(), _packed
    else:
        shape, read = codes.shape, _plain
    return LazyTensor(shape, partial(read, parts, config))


def _experts(name: str, parts: Tensors, config: Config) -> LazyTensor:
    stack = parts.get("weight", parts.get("weight_packed"))
    if stack is None:
        raise CannotCompare(f"there is no reference for the format of {name}")
    # gpt-oss stores groups on a side of their own, and multiplies from the left.
    is_gpt_oss = stack.dim() == 4
    if is_gpt_oss:
        parts = {**parts, "weight": stack.flatten(2)}
    experts = []
    for index in range(len(stack)):
        own = {
            k: v[index] if v.shape[:1] == stack.shape[:1] else v
            for k, v in parts.items()
        }
        matrix = _matrix(name, own, config)
        experts.append(matrix.transposed() if is_gpt_oss else matrix)
    return LazyTensor.stack(experts)


def _packing(config: Config) -> str:
    """awq, gptq or gptq_v2."""
    if config["quant_method"] == "gptq":
        return str(config.get("checkpoint_format") or config.get("format")).lower()
    if config["quant_method"] == "awq":
        return "awq"
    name = config.get("packing_format") or config.get("backend") or ""
    if "awq" in name:
        return "awq"
    is_own = "round" in name and ("gptqmodel" in name or "gptq" not in name)
    return "gptq_v2" if is_own else "gptq"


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
    if _packing(config) != "gptq_v2":
        # The first version subtracts a word of ones from each word of zero points.
        zeros = zeros + sum(1 << shift for shift in range(0, 32, bits))
    codes = _unpack(parts["qweight"].T, bits).flatten(1)
    zeros = _unpack(zeros, bits).flatten(1).T
    groups = parts.get("g_idx")
    if groups is not None and not (groups.diff() < 0).any():
        groups = None  # some writers leave it blank where there is no order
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
    zeros, groups = parts.get("weight_zero_point"), parts.get("weight_g_idx")
    return _scaled(parts["weight"], _scales(parts), zeros, groups, config)


def _float4(parts: Tensors, config: Config) -> torch.Tensor:
    pairs = parts["weight" if "weight" in parts else "weight_packed"].int()
    codes = torch.stack((pairs % 16, pairs // 16), dim=-1).flatten(1)
    exponents, mantissas = codes // 2 % 4, codes % 2
    sizes = torch.where(
        exponents > 0, (2 + mantissas) * 2**exponents / 4, mantissas / 2
    )
    values = torch.where(codes < 8, sizes, -sizes)
    scales = _scales(parts) * parts.get("weight_scale_2", 1)
    scales = scales / parts.get("weight_global_scale", 1)
    return values * scales.repeat_interleave(values.size(1) // scales.size(1), dim=1)


def _slimquant(parts: Tensors, config: Config) -> torch.Tensor:
    """The scales are for codes that stand in the high half of a signed byte."""
    pairs = parts["weight"]
    codes = torch.stack((pairs & -16, pairs << 4), dim=-1).flatten(1)
    return _scaled(codes, _scales(parts), None, None, config)


def _scales(parts: Tensors) -> torch.Tensor:
    scales = next(parts[name] for name in _SCALES if name in parts)
    is_exponent = scales.dtype == torch.uint8  # ue8m0
    return torch.exp2(scales.float() - 127) if is_exponent else scales.float()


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
    for size in (1, length, *_stated_sizes(config), 128):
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
