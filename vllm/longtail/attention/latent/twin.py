"""What latent prefill asks of our `varlen_attention`, in Triton. None of upstream's
Triton kernels for packed keys returns softmax's denominators."""

import torch

from vllm.longtail.common.device import current_chip
from vllm.triton_utils import tl, triton

Tensor = torch.Tensor

_SMALLEST_TILE = 16  # of `tl.dot`
# Queries, keys and warps. With no matrix cores, both operands are in registers.
_TILE_ON_MATRIX_CORES, _TILE_WITHOUT = (64, 32, 4), (16, 16, 8)


def varlen_attention(
    output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_start_loc: Tensor,
    max_query_len: int,
    scale: float,
    causal: bool,
    key_start_loc: Tensor | None,
    log_sum_exp: Tensor,
) -> None:
    """Each query head has its own keys and values, and `max_query_len` is binding."""
    chip = current_chip()
    has_cores = chip and chip.triton_uses_matrix_cores
    rows, keys, warps = _TILE_ON_MATRIX_CORES if has_cores else _TILE_WITHOUT
    tokens, heads, head_size = query.shape
    # Tiles are powers of two, so a head of 192 is taken as 128 and 64.
    first_dims = _tile_for(head_size // 2 + 1)
    grid = triton.cdiv(max_query_len, rows), len(query_start_loc) - 1, heads
    tensors = output, query, key, value
    latent_prefill_kernel[grid](
        *(*tensors, log_sum_exp, query_start_loc),
        query_start_loc if key_start_loc is None else key_start_loc,
        *(stride for tensor in tensors for stride in tensor.stride()[:2]),
        *(scale, tokens, int(causal)),
        HEAD_SIZE=head_size,
        VALUE_SIZE=value.size(2),
        FIRST_DIMS=first_dims,
        OTHER_DIMS=_tile_for(head_size - first_dims),
        VALUE_DIMS=_tile_for(value.size(2)),
        ROWS=rows,
        KEYS=keys,
        num_warps=warps,
        num_stages=1,
    )


def _tile_for(size: int) -> int:
    return max(_SMALLEST_TILE, triton.next_power_of_2(size))


@triton.jit
def _load(
    rows: tl.tensor,
    exist: tl.tensor,
    FIRST: tl.constexpr,
    DIMS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    dims = FIRST + tl.arange(0, DIMS)[None, :]
    return tl.load(rows[:, None] + dims, exist[:, None] & (dims < SIZE), 0.0)


@triton.jit(do_not_specialize=["tokens", "causal"])
def latent_prefill_kernel(
    output: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_sum_exp: tl.tensor,
    query_starts: tl.tensor,
    key_starts: tl.tensor,
    output_token_stride: tl.tensor,
    output_head_stride: tl.tensor,
    query_token_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key_token_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_token_stride: tl.tensor,
    value_head_stride: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    causal: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    FIRST_DIMS: tl.constexpr,
    OTHER_DIMS: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    first_row, sequence, head = (
        tl.program_id(0) * ROWS,
        tl.program_id(1),
        tl.program_id(2),
    )
    first_token = tl.load(query_starts + sequence)
    row_count = tl.load(query_starts + sequence + 1) - first_token
    if first_row >= row_count:
        return
    first_key = tl.load(key_starts + sequence)
    key_count = tl.load(key_starts + sequence + 1) - first_key

    rows = first_row + tl.arange(0, ROWS)
    row_exists = rows < row_count
    at = (first_token + rows).to(tl.int64)
    # The queries are the sequence's last tokens.
    ends = tl.minimum(key_count, key_count - causal * (row_count - 1 - rows))
    queries = query + at * query_token_stride + head * query_head_stride
    first_query = _load(queries, row_exists, 0, FIRST_DIMS, HEAD_SIZE)
    if HEAD_SIZE > FIRST_DIMS:
        other_query = _load(queries, row_exists, FIRST_DIMS, OTHER_DIMS, HEAD_SIZE)

    maxima = tl.full([ROWS], float("-inf"), tl.float32)
    sums = tl.zeros([ROWS], tl.float32)
    outputs = tl.zeros([ROWS, VALUE_DIMS], tl.float32)
    for start in range(0, tl.max(ends), KEYS):
        columns = start + tl.arange(0, KEYS)
        exists = columns < key_count
        key_at = (first_key + columns).to(tl.int64)
        keys = key + key_at * key_token_stride + head * key_head_stride
        scores = tl.dot(first_query, _load(keys, exists, 0, FIRST_DIMS, HEAD_SIZE).T)
        if HEAD_SIZE > FIRST_DIMS:
            other_keys = _load(keys, exists, FIRST_DIMS, OTHER_DIMS, HEAD_SIZE)
            scores += tl.dot(other_query, other_keys.T)
        scores = tl.where(columns < ends[:, None], scores * scale, float("-inf"))

        raised = tl.maximum(maxima, tl.max(scores, 1))
        shift = tl.where(raised == float("-inf"), 0.0, raised)
        weights, shrink = tl.exp(scores - shift[:, None]), tl.exp(maxima - shift)
        values = value + key_at * value_token_stride + head * value_head_stride
        tile = _load(values, exists, 0, VALUE_DIMS, VALUE_SIZE)
        outputs = outputs * shrink[:, None] + tl.dot(weights.to(tile.dtype), tile)
        sums = sums * shrink + tl.sum(weights, 1)
        maxima = raised

    # A query that sees no key gives zeros, and a logarithm of minus infinity.
    sums = tl.where(sums == 0, 1.0, sums)
    tl.store(log_sum_exp + head * tokens + at, maxima + tl.log(sums), row_exists)
    dims = tl.arange(0, VALUE_DIMS)[None, :]
    tl.store(
        output + (at * output_token_stride + head * output_head_stride)[:, None] + dims,
        outputs / sums[:, None],
        row_exists[:, None] & (dims < VALUE_SIZE),
    )
