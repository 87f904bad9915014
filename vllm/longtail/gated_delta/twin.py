"""Upstream's Triton kernels, called with the arguments of `gated_delta_prefill`."""

from collections.abc import Callable

import torch

from vllm.longtail.gated_delta.triton_tiles import register_tiles

Tensor = torch.Tensor


def triton_prefill(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    query_start_loc: Tensor,
    scale: float,
    initial_state: Tensor | None,
) -> Callable[[], Tensor]:
    """What computes the output. It reads nothing on the host, as a graph needs."""
    from vllm.third_party.flash_linear_attention.ops import chunk, index

    register_tiles()
    chunks = query_start_loc, chunk.FLA_CHUNK_SIZE
    indices = index.prepare_chunk_indices(*chunks)
    offsets = index.prepare_chunk_offsets(*chunks)

    def run() -> Tensor:
        output, _ = chunk.chunk_gated_delta_rule(
            *(each[None] for each in (query, key, value, log_decay, beta)),
            scale=scale,
            initial_state=initial_state,
            output_final_state=True,
            cu_seqlens=query_start_loc,
            chunk_indices=indices,
            chunk_offsets=offsets,
        )
        return output[0]

    return run
