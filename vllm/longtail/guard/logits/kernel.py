"""`sampling.blank_unusable_rows` on a card: one launch, which reads the logits once and
writes only to a row that is unusable."""

import torch

from vllm.triton_utils import tl, triton

_COLUMNS_AT_ONCE = 8192


@triton.jit
def _blank_unusable_rows_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    vocabulary_size: tl.tensor,
    row_starts: tl.tensor,
    first_unusable: tl.tensor,
    columns_at_once: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    first_row = tl.load(row_starts + request)
    offsets = tl.arange(0, columns_at_once)
    found = 0
    for row in range(first_row, tl.load(row_starts + request + 1)):
        values = logits + row.to(tl.int64) * row_stride  # type: ignore[attr-defined]
        peaks = tl.full([columns_at_once], float("-inf"), tl.float32)
        for start in range(0, vocabulary_size, columns_at_once):
            columns = start + offsets
            part = tl.load(values + columns, columns < vocabulary_size, float("-inf"))
            part = part.to(tl.float32)
            # A maximum passes over NaN.
            peaks = tl.maximum(peaks, tl.where(part != part, float("inf"), part))
        if tl.abs(tl.max(peaks, axis=0)) == float("inf"):
            found = tl.where(found == 0, row - first_row + 1, found)
            for start in range(0, vocabulary_size, columns_at_once):
                columns = start + offsets
                tl.store(values + columns, 0.0, columns < vocabulary_size)
    tl.store(first_unusable + request, found)


def blank_unusable_rows(logits: torch.Tensor, row_starts: torch.Tensor) -> torch.Tensor:
    requests = len(row_starts) - 1
    first_unusable = torch.empty(requests, dtype=torch.int32, device=logits.device)
    _blank_unusable_rows_kernel[(requests,)](
        logits,
        logits.stride(0),
        logits.size(1),
        row_starts,
        first_unusable,
        _COLUMNS_AT_ONCE,
        num_warps=8,
    )
    return first_unusable
