"""Run our kernels on small seeded inputs, against PyTorch in fp64 on the CPU.

One wrong kernel fails one check. A crash or a hang is for the caller to survive.
"""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from vllm.longtail import kernels
from vllm.longtail.kernels.packing import pack

Tensor = torch.Tensor

_KV_HEADS, _GROUP, _BLOCK_SIZE = 2, 2, 16
# Of the largest output in a row. fp16 rounds each weight and output by 0.0005.
_TOLERANCE = 0.004


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    error: float | None  # None if the output is not finite
    tolerance: float


def run_checks(device: str) -> tuple[Check, ...]:
    on_hip = device == "cuda" and bool(torch.version.hip)
    if on_hip:
        kernels.load("gcn")
        for extension in ("_C_stable_libtorch", "_moe_C_stable_libtorch"):
            importlib.import_module(f"vllm.{extension}")
    else:
        kernels.load()
    torch.manual_seed(0)
    # On a card, the CPU only computes a few small references.
    torch.set_num_threads(1)
    checks = []
    for name, (measure, tolerance) in (
        _CHECKS | _HIP_CHECKS if on_hip else _CHECKS
    ).items():
        error = measure(device)
        finite = error if math.isfinite(error) else None
        checks.append(Check(name, error <= tolerance, finite, tolerance))
    return tuple(checks)


def _cache_write(device: str) -> float:
    tokens, blocks, head_size = 21, 3, 128
    key, value = _normal(2, tokens, _KV_HEADS, head_size)
    slots = torch.randperm(blocks * _BLOCK_SIZE)[:tokens]
    expected = _normal(blocks, _KV_HEADS, _BLOCK_SIZE, 2 * head_size)
    cache = expected.clone().to(device)
    inputs = (tensor.to(device) for tensor in (key, value, slots))
    torch.ops.longtail.write_kv_cache(cache, *inputs)
    expected[slots // _BLOCK_SIZE, :, slots % _BLOCK_SIZE] = torch.cat([key, value], -1)
    return (cache.cpu() - expected).abs().max().item()


def _paged(device: str, head_size: int, tokens: list[int], lengths: list[int]) -> float:
    width = -(-max(lengths) // _BLOCK_SIZE)
    table = torch.randperm(len(lengths) * width).view(-1, width)
    cache = _normal(table.numel(), _KV_HEADS, _BLOCK_SIZE, 2 * head_size)
    query = _normal(sum(tokens), _KV_HEADS * _GROUP, head_size)
    expected = []
    for queries, blocks, length in zip(
        query.split(tokens), table, lengths, strict=True
    ):
        rows = cache[blocks].transpose(1, 2).flatten(0, 1)[:length]
        key, value = rows.chunk(2, dim=-1)
        expected.append(_reference(queries, key, value, causal=True))
    inputs = (query, cache, table.int(), _starts(tokens), torch.tensor(lengths).int())
    attend = torch.ops.longtail.paged_attention
    return _error(attend, inputs, device, max(tokens), True, torch.cat(expected))


def _vision(device: str) -> float:
    patches, head_size = [70, 25], 80
    query, key, value = _normal(3, sum(patches), _KV_HEADS, head_size)
    images = zip(*(each.split(patches) for each in (query, key, value)), strict=True)
    expected = torch.cat([_reference(q, k, v, causal=False) for q, k, v in images])
    inputs = (query, key, value, _starts(patches))
    attend = torch.ops.longtail.varlen_attention
    return _error(attend, inputs, device, max(patches), False, expected)


def _four_bit_matmul(device: str) -> float:
    rows, columns, inner, group = 3, 64, 256, 128
    codes = torch.randint(16, (columns, inner), dtype=torch.uint8)
    scales, x = _normal(columns, inner // group) / 8, _normal(rows, inner)
    weights = (codes.double() - 8) * scales.repeat_interleave(group, dim=1)
    packed = pack(codes, scales, None, "int4")
    output = _nans(device, rows, columns)
    weight = (each.to(device) for each in (packed.weight, packed.scales))
    inputs = (x.to(device), "int4", *weight)
    torch.ops.longtail.weight_only_matmul(output, *inputs, None, group)
    return _relative_error(output, x.double() @ weights.T)


def _few_row_matmul(device: str) -> float:
    x, weights, output = _normal(3, 512), _normal(70, 512), _nans(device, 3, 70)
    torch.ops.longtail.few_row_matmul(output, x.to(device), weights.to(device), None)
    return _relative_error(output, x.double() @ weights.double().T)


def _library_matmul(device: str) -> float:
    """Recent releases of rocBLAS come without their kernels for gfx906."""
    x, weights = _normal(64, 256), _normal(256, 64)
    output = x.to(device) @ weights.to(device)
    return _relative_error(output, x.double() @ weights.double())


def _wide_norm(device: str) -> float:
    """Upstream gives a row of this length 1,024 threads."""
    x, weight, output = _normal(2, 8192), _normal(8192), _nans(device, 2, 8192)
    torch.ops._C.rms_norm(output, x.to(device), weight.to(device), 1e-6)
    expected = torch.nn.functional.rms_norm(x.double(), [8192], weight.double(), 1e-6)
    return _relative_error(output, expected)


def _wide_routing(device: str) -> float:
    """The share of routes that 1,024 threads do not sort to their expert's block."""
    experts, block = 128, 16
    chosen = torch.randint(experts, (300, 8), dtype=torch.int32)
    routes = chosen.numel()
    room = routes + experts * block
    order, owners, used = (
        torch.full([size], -1, dtype=torch.int32).to(device)
        for size in (room, room // block, 1)
    )
    torch.ops._moe_C.moe_align_block_size(
        chosen.to(device), experts, block, order, owners, used, None
    )
    placed = zip(
        order.tolist()[: int(used)],
        owners.repeat_interleave(block).tolist(),
        strict=False,
    )
    return len(set(enumerate(chosen.flatten().tolist())) - set(placed)) / routes


def _error(
    attend: Callable[..., None],
    inputs: tuple[Tensor, ...],
    device: str,
    max_query_len: int,
    causal: bool,
    expected: Tensor,
) -> float:
    output = torch.full_like(inputs[0], torch.nan).to(device)
    scale = output.shape[-1] ** -0.5
    attend(output, *(each.to(device) for each in inputs), max_query_len, scale, causal)
    return _relative_error(output, expected)


def _relative_error(output: Tensor, expected: Tensor) -> float:
    difference = (output.cpu() - expected).abs()
    return (difference / expected.abs().amax(dim=-1, keepdim=True)).max().item()


def _reference(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
    visible = torch.ones(len(query), len(key), dtype=torch.bool)
    if causal:
        visible = visible.tril(len(key) - len(query))
    q, k, v = (each.double().transpose(0, 1) for each in (query, key, value))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, attn_mask=visible, enable_gqa=True).transpose(0, 1)


def _normal(*size: int) -> Tensor:
    return torch.randn(size).half()


def _nans(device: str, *size: int) -> Tensor:
    return torch.full(size, torch.nan, dtype=torch.half).to(device)


def _starts(counts: list[int]) -> Tensor:
    return torch.tensor([0, *counts]).cumsum(0).int()


_CHECKS: dict[str, tuple[Callable[[str], float], float]] = {
    "cache write": (_cache_write, 0.0),
    "prefill": (
        partial(_paged, head_size=128, tokens=[70, 19], lengths=[70, 150]),
        _TOLERANCE,
    ),
    # Long enough to be split across blocks and merged.
    "decode": (
        partial(_paged, head_size=64, tokens=[1, 1], lengths=[1500, 37]),
        _TOLERANCE,
    ),
    "vision": (_vision, _TOLERANCE),
    "4-bit matmul": (_four_bit_matmul, _TOLERANCE),
}
# Hygon's compiler has been known to limit a kernel to 256 threads, without a word.
_HIP_CHECKS: dict[str, tuple[Callable[[str], float], float]] = {
    "few-row matmul": (_few_row_matmul, _TOLERANCE),
    "torch's matmul": (_library_matmul, _TOLERANCE),
    "wide norm": (_wide_norm, _TOLERANCE),
    "wide routing": (_wide_routing, 0.0),
}
