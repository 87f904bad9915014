"""The check of upstream's kernels: Triton's attention and experts, and on AMD and Hygon
cards those that the vendors' compilers and libraries have been known to break."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import rms_norm, silu

from vllm.longtail.kernels import choices
from vllm.longtail.kernels.testing.attention import Batch, Shape, as_latent
from vllm.longtail.kernels.testing.seeded import Seeded
from vllm.longtail.tuning import triton_calls
from vllm.longtail.tuning.check.attention_cases import (
    new_output,
    reference,
    tokens_to_cache,
    unpaged_cases,
)
from vllm.longtail.tuning.check.case import LIBRARY_TOLERANCE, Case, Kernel

Tensor = torch.Tensor

_EXPERTS, _TOP_K, _HIDDEN, _WIDTH = 8, 2, 256, 128


class LatentSizes(NamedTuple):
    """Of the compressed cache, and of a head that is expanded from it."""

    latent: int
    rotary: int
    keys: int
    values: int


def triton_attention(head_size: int, dtype: torch.dtype) -> Kernel:
    """Triton compiles a kernel for each head size and dtype, so only the model's is
    checked."""
    name = f"{choices.TRITON_ATTENTION}_head{head_size}_{_name(dtype)}"
    cases = partial(_attention, head_size, dtype)
    return Kernel(name, "Triton attention", cases, calls_library=True)


def triton_latent(sizes: LatentSizes, dtype: torch.dtype) -> Kernel:
    name = "_".join([choices.TRITON_LATENT, *map(str, sizes), _name(dtype)])
    cases = partial(_latent, sizes, dtype)
    return Kernel(name, "Triton latent", cases, calls_library=True)


def triton_experts(dtype: torch.dtype) -> Kernel:
    name = f"{choices.TRITON_EXPERTS}_{_name(dtype)}"
    return Kernel(name, "Triton experts", partial(_experts, dtype), calls_library=True)


def on_hip() -> Iterator[Kernel]:
    for name, cases in (("torch_matmul", _matmul), ("wide_norm", _wide_norm)):
        yield Kernel(name, name, cases, calls_library=True, is_required=True)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _tolerance(dtype: torch.dtype) -> float:
    """bfloat16 has three bits less than float16."""
    return LIBRARY_TOLERANCE * (4 if dtype == torch.bfloat16 else 1)


def _attention(
    head_size: int, dtype: torch.dtype, multiprocessors: int
) -> Iterator[Case]:
    prompts = [(17 + n % 7, 40 + 3 * n) for n in range(multiprocessors // 8)]
    # Decodes alone take a kernel that splits the keys.
    for lengths in (((9, 41), (1, 20), *prompts), ((1, 40 + 8 * multiprocessors),)):
        batch = Batch(Shape(lengths, head_size, group=4))
        yield Case(
            *("Triton attention", triton_calls.attend, new_output(batch).to(dtype)),
            *(
                triton_calls.inputs_of(batch, dtype),
                reference(batch),
                _tolerance(dtype),
            ),
        )
    key, value, slots = tokens_to_cache(batch)
    cache, arguments = batch.kv_cache.to(dtype), (key.to(dtype), value.to(dtype), slots)
    empty = torch.full_like(cache, torch.nan)
    yield Case("Triton attention", triton_calls.write_cache, empty, arguments, cache, 0)


def _latent(
    sizes: LatentSizes, dtype: torch.dtype, multiprocessors: int
) -> Iterator[Case]:
    from vllm.longtail.attention.latent import twin

    group, tolerance = "Triton latent", _tolerance(dtype)
    lengths = ((1, 40 + 8 * multiprocessors), (1, 3))
    batch = Batch(as_latent(Shape(lengths, group=20), sizes.latent, sizes.rotary))
    call, arguments = triton_calls.attend_latent, triton_calls.inputs_of(batch, dtype)
    output = new_output(batch).to(dtype)
    yield Case(group, call, output, arguments, reference(batch), tolerance)

    prompts = [(17 + 7 * n, 40 + 9 * n) for n in range(1 + multiprocessors // 8)]
    shape = Shape(((9, 9), *prompts), sizes.keys, 2, 1, value_size=sizes.values)
    yield from unpaged_cases(
        group, twin.varlen_attention, Batch(shape), dtype, tolerance
    )


def _experts(dtype: torch.dtype, multiprocessors: int) -> Iterator[Case]:
    random = Seeded()
    up = (random.normal(_EXPERTS, 2 * _WIDTH, _HIDDEN) * _HIDDEN**-0.5).to(dtype)
    down = (random.normal(_EXPERTS, _HIDDEN, _WIDTH) * _WIDTH**-0.5).to(dtype)
    # Few tokens and many have tiles of other sizes.
    for tokens in (1, 2 * multiprocessors + 7):
        x = random.normal(tokens, _HIDDEN).to(dtype)
        ids = random.routes(tokens, _TOP_K, _EXPERTS)
        shares = random.normal(tokens, _TOP_K).float().softmax(dim=-1)
        gate, value = (x.float() @ up.float().mT).chunk(2, dim=-1)
        by_expert = (silu(gate) * value) @ down.float().mT
        chosen = by_expert[ids.long(), torch.arange(tokens)[:, None]]
        yield Case(
            *("Triton experts", _run_experts, torch.full_like(x, torch.nan)),
            (x, up, down, shares, ids),
            (chosen * shares[..., None]).sum(dim=1),
            _tolerance(dtype),
        )
    if torch.version.hip:
        yield _wide_routing()


def _run_experts(output: Tensor, *arguments: Tensor) -> None:
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    output.copy_(fused_experts(*arguments))


def _matmul(multiprocessors: int) -> Iterator[Case]:
    """Recent releases of rocBLAS come without their kernels for gfx906."""
    random = Seeded()
    x, weights = random.normal(64, 256), random.normal(256, 64)
    yield Case(
        "torch's matmul",
        lambda output, x, weights: output.copy_(x @ weights),
        *(x.new_full((64, 64), torch.nan), (x, weights)),
        *(x.float().mm(weights.float()), LIBRARY_TOLERANCE),
    )


def _wide_norm(multiprocessors: int) -> Iterator[Case]:
    """Upstream gives a row of this length 1,024 threads. Hygon's compiler has been
    known to limit a kernel to 256, silently."""
    import vllm._C_stable_libtorch  # noqa: F401

    random = Seeded()
    x, weight = random.normal(2, 8192), random.normal(8192)
    yield Case(
        *("wide norm", torch.ops._C.rms_norm, torch.full_like(x, torch.nan)),
        *((x, weight, 1e-6), rms_norm(x.float(), [8192], weight.float(), 1e-6)),
    )


def _wide_routing() -> Case:
    """Triton's experts rely on 1,024 threads to sort each route to its expert."""
    import vllm._moe_C_stable_libtorch  # noqa: F401

    experts, block = 128, 16
    chosen = Seeded().routes(300, 8, experts)
    routes = chosen.numel()

    def find_experts(output: Tensor, chosen: Tensor) -> None:
        room = routes + experts * block
        order, owners, used = (
            chosen.new_full([size], -1) for size in (room, room // block, 1)
        )
        torch.ops._moe_C.moe_align_block_size(
            chosen, experts, block, order, owners, used, None
        )
        blocks = owners.tolist()
        placed = enumerate(order.tolist()[: int(used)])
        found = {route: blocks[place // block] for place, route in placed}
        output.copy_(torch.tensor([found.get(route, -1) for route in range(routes)]))

    expected = chosen.flatten()
    return Case("wide routing", find_experts, expected * 0 - 1, (chosen,), expected, 0)
