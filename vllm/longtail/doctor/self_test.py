"""Run our kernels on small seeded inputs, against PyTorch in fp64 on the CPU.

One wrong kernel fails one check. A crash or a hang is for the caller to survive.
"""

import importlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from vllm.longtail import kernels
from vllm.longtail.kernels.packing import FORMATS
from vllm.longtail.kernels.testing.attention import Batch, CacheWrite, Shape
from vllm.longtail.kernels.testing.matmul import (
    DenseProduct,
    ExpertProduct,
    FewRowProduct,
    Weights,
)
from vllm.longtail.kernels.testing.seeded import Seeded
from vllm.longtail.kernels.variants import matmul_variants

Tensor = torch.Tensor

# Of the largest output in a row. fp16 rounds each weight and output by 0.0005.
_TOLERANCE = 0.004
_PREFILL = Shape(((70, 70), (19, 150)), head_size=128, kv_heads=2)
# Long enough to be split across blocks and merged.
_DECODE = Shape(((1, 1500), (1, 37)), head_size=64, kv_heads=2)
_VISION = Shape(((70, 70), (25, 25)), head_size=80, kv_heads=2, group=1, causal=False)
# For each of the ops' formats, the name of its check and the weights that it takes.
_MATMULS = {
    "int4": ("4-bit matmul", "int4 with zeros"),
    "int8": ("8-bit matmul", "int8 with zeros"),
    "fp8": ("fp8 matmul", "fp8"),
    "fp16": ("fp16 matmul", "fp16"),
}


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
    # On a card, the CPU only computes a few small references.
    torch.set_num_threads(1)
    checks = list(_our_kernels(device))
    if on_hip:
        # Hygon's compiler has been known to limit a kernel to 256 threads, silently.
        checks += [
            _check("torch's matmul", _library_matmul(device)),
            _check("wide norm", _wide_norm(device)),
            _check("wide routing", _wide_routing(device), tolerance=0.0),
        ]
    return tuple(checks)


def _our_kernels(device: str) -> Iterator[Check]:
    yield _check("cache write", _cache_write(device), tolerance=0.0)
    yield _check("prefill", _paged_attention(_PREFILL, device))
    yield _check("decode", _paged_attention(_DECODE, device))
    yield _check("vision", _unpaged_attention(_VISION, device))
    for format in FORMATS:
        yield from _every_variant(format, device)
    weights = Weights("int4", (5, 40, 64), group_size=32)
    experts = ExpertProduct(weights, weights.routes(9, 2, 5), with_route_weights=True)
    yield _check("expert matmul", _matmul(experts, device))
    if kernels.loaded_family() == "gcn":
        few_rows = FewRowProduct(Weights("fp16", (70, 512)), rows=3)
        yield _check("few-row matmul", _matmul(few_rows, device))


def _every_variant(format: str, device: str) -> Iterator[Check]:
    """The format's worst error, and then each variant that is wrong."""
    name, quantization = _MATMULS[format]
    errors = {}
    for variant in matmul_variants(format).values():
        # A whole tile and a ragged one, in each dimension.
        shape = variant.columns + 8, variant.inner + 40
        weights = Weights(quantization, shape, group_size=32)
        product = DenseProduct(weights, variant.rows + 1, with_bias=True)
        errors[variant.name] = _matmul(product, device, variant=variant.name)
    yield _check(name, max(errors.values()))
    checks = (_check(variant, error) for variant, error in errors.items())
    yield from (check for check in checks if not check.passed)


def _check(name: str, error: float, tolerance: float = _TOLERANCE) -> Check:
    finite = error if math.isfinite(error) else None
    return Check(name, error <= tolerance, finite, tolerance)


def _cache_write(device: str) -> float:
    batch = Batch(Shape(((1, 1),), head_size=128, kv_heads=2))
    slots = batch.permutation(len(batch.kv_cache) * batch.shape.block_size)
    write = CacheWrite(batch, slots[:21])
    cache = _run("write_kv_cache", write.arguments, device)
    return (cache - write.expected).abs().max().item()


def _paged_attention(shape: Shape, device: str) -> float:
    batch = Batch(shape)
    arguments = batch.arguments(torch.full_like(batch.query, torch.nan))
    return _attention_error(batch, _run("paged_attention", arguments, device))


def _unpaged_attention(shape: Shape, device: str) -> float:
    batch = Batch(shape)
    arguments = batch.unpaged_arguments(torch.full_like(batch.query, torch.nan))
    return _attention_error(batch, _run("varlen_attention", arguments, device))


def _attention_error(batch: Batch, output: Tensor) -> float:
    sequences = range(len(batch.shape.lengths))
    expected = torch.cat([batch.reference(index, torch.double) for index in sequences])
    return _relative_error(output, expected)


def _matmul(product: DenseProduct, device: str, **options: str) -> float:
    arguments = product.arguments(product.new_output())
    output = _run(product.op, arguments, device, **options)
    return _relative_error(output, product.reference(torch.double))


def _run(op: str, arguments: Sequence[object], device: str, **options: str) -> Tensor:
    """Copy the arguments to the device, and the op's output back.

    Inputs are made on the CPU, so that a broken library cannot fail our kernels.
    """
    copies: list[Any] = [
        each.to(device) if isinstance(each, Tensor) else each for each in arguments
    ]
    getattr(torch.ops.longtail, op)(*copies, **options)
    return copies[0].cpu()


def _library_matmul(device: str) -> float:
    """Recent releases of rocBLAS come without their kernels for gfx906."""
    random = Seeded()
    x, weights = random.normal(64, 256), random.normal(256, 64)
    output = x.to(device) @ weights.to(device)
    return _relative_error(output.cpu(), x.double() @ weights.double())


def _wide_norm(device: str) -> float:
    """Upstream gives a row of this length 1,024 threads."""
    random = Seeded()
    x, weight = random.normal(2, 8192), random.normal(8192)
    output = torch.full_like(x, torch.nan).to(device)
    torch.ops._C.rms_norm(output, x.to(device), weight.to(device), 1e-6)
    expected = torch.nn.functional.rms_norm(x.double(), [8192], weight.double(), 1e-6)
    return _relative_error(output.cpu(), expected)


def _wide_routing(device: str) -> float:
    """The share of routes that 1,024 threads do not sort to their expert's block."""
    experts, block = 128, 16
    chosen = Seeded().routes(300, 8, experts)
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


def _relative_error(output: Tensor, expected: Tensor) -> float:
    """Infinite where the output has NaN, which `max` would pass over."""
    errors = (output - expected).abs() / expected.abs().amax(dim=-1, keepdim=True)
    return errors.nan_to_num(nan=math.inf, posinf=math.inf).max().item()
