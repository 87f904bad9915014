"""Trials of gated-delta prefill, on one seeded sequence, beside Triton's."""

from functools import partial

import torch

from vllm.longtail.gated_delta.twin import triton_prefill
from vllm.longtail.kernels import choices, gated_delta
from vllm.longtail.kernels.gated_delta import HEAD_SIZE
from vllm.longtail.kernels.testing.gated_delta import DeltaBatch, DeltaShape
from vllm.longtail.tuning.timing.trial import Call, Trial


def trial(shape: gated_delta.Shape, tokens: int, with_triton: bool = True) -> Trial:
    batch = DeltaShape((tokens,), *shape)
    variants = gated_delta.candidates()
    has_twin = with_triton and not choices.has_failed(gated_delta.TRITON)
    state_bytes = shape.value_heads * HEAD_SIZE**2 * torch.float32.itemsize
    # Queries and keys; values and outputs.
    token_bytes = 2 * sum(shape) * HEAD_SIZE * torch.half.itemsize
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    return Trial(
        shape=str(shape),
        rows=tokens,
        flops=batch.flops,
        bytes=2 * state_bytes + tokens * token_bytes,
        # A layer's inputs have just been written, and may well be in the L2 cache.
        rotated_bytes=state_bytes,
        variants=tuple(variants),
        built_in=gated_delta.built_in(shape, 1, card.multi_processor_count),
        twin=gated_delta.TRITON if has_twin else None,
        prepare=partial(_prepare, batch, variants, has_twin),
    )


def _prepare(
    shape: DeltaShape, variants: list[str], has_twin: bool, calls: int
) -> dict[str, Call]:
    batch = DeltaBatch(shape, "cuda")
    result = batch.new_result()
    *inputs, state = batch.arguments
    turns = [(*inputs, state.clone()) for _ in range(calls)]

    def ours(variant: str, turn: int) -> torch.Tensor:
        torch.ops.longtail.gated_delta_prefill(*result, *turns[turn], variant=variant)
        return result.output

    by_name: dict[str, Call] = {name: partial(ours, name) for name in variants}
    if has_twin:
        twins = [triton_prefill(*arguments) for arguments in turns]
        by_name[gated_delta.TRITON] = lambda turn: twins[turn]()
    return by_name
