"""Upstream's Triton attention and 4-bit GEMM, called as its engine calls them.

These need vLLM on a CUDA device, real or mocked.
"""

from collections.abc import Callable

import torch

from benchmarks.shapes import GROUP_SIZE
from vllm.longtail.kernels.testing.attention import Batch, Shape


def triton_attention(batch: Batch) -> Callable[[], object]:
    from vllm.v1.attention.backends import triton_attn as backend
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    shape, query = batch.shape, batch.query.contiguous()
    keys, values = (
        batch.kv_cache.nan_to_num().transpose(1, 2).split(shape.head_size, -1)
    )
    threshold = backend.MIN_LAUNCH_GRID_SIZE_2D // shape.kv_heads
    segments = (threshold, shape.heads, backend.NUM_PAR_SOFTMAX_SEGMENTS)
    padded_head = 1 << (shape.head_size - 1).bit_length()
    arguments = {
        "q": query,
        "k": keys,
        "v": values,
        "out": torch.empty_like(query),
        "cu_seqlens_q": batch.query_start_loc,
        "max_seqlen_q": max(tokens for tokens, _ in shape.lengths),
        "seqused_k": batch.seq_lens,
        "max_seqlen_k": max(count for _, count in shape.lengths),
        "softmax_scale": shape.scale,
        "causal": shape.causal,
        "window_size": (-1, -1),
        "block_table": batch.block_table,
        "softcap": 0,
        "q_descale": None,
        "k_descale": None,
        "v_descale": None,
        "seq_threshold_3D": threshold,
        "num_par_softmax_segments": segments[-1],
        "softmax_segm_output": query.new_empty(
            *segments, padded_head, dtype=torch.float
        ),
        "softmax_segm_max": query.new_empty(segments, dtype=torch.float),
        "softmax_segm_expsum": query.new_empty(segments, dtype=torch.float),
    }
    return lambda: unified_attention(**arguments)


def run_triton_attention(shape: Shape) -> None:
    triton_attention(Batch(shape, "cuda"))()


def triton_matmul(x: torch.Tensor, columns: int) -> Callable[[], object]:
    from vllm.model_executor.kernels.linear.mixed_precision.triton_w4a16 import (
        triton_w4a16_gemm,
    )

    inner = x.shape[1]
    groups = inner // GROUP_SIZE
    weight, zeros = (
        torch.randint(2**31, size, dtype=torch.int32, device=x.device)
        for size in ((inner, columns // 8), (groups, columns // 8))
    )
    scales = x.new_full((groups, columns), 0.01)
    return lambda: triton_w4a16_gemm(x, weight, scales, zeros, GROUP_SIZE)
