"""Compile a Triton kernel for the card, run it, and compare it with PyTorch.

A version does not tell whether Triton works: it needs a C compiler, the vendor's
libraries and sometimes the vendor's clang, and forks share the version of releases
that do not know the chip. Only a step's own process imports this.
"""

import os

import torch
import triton
import triton.language as tl

from .gather import engine_path

_SIZE = 32
# Of the largest weight in a row. An approximate exp is off by less than 1e-5.
_TOLERANCE = 0.01


@triton.jit
def _attention_weights(  # type: ignore[no-untyped-def]  # noqa: ANN202
    output: tl.tensor, queries: tl.tensor, keys: tl.tensor, size: tl.constexpr
):  # Triton reads annotations, and takes none for the result.
    """Has what the engine's kernels have: a product, reductions and an exp."""
    offsets = tl.arange(0, size)[:, None] * size + tl.arange(0, size)[None, :]
    scores = tl.dot(tl.load(queries + offsets), tl.load(keys + offsets))
    weights = tl.exp(scores - tl.max(scores, axis=1)[:, None])
    tl.store(output + offsets, weights / tl.sum(weights, axis=1)[:, None])


def computes_right() -> bool:
    # A cached kernel would hide a compiler that no longer works.
    os.environ.update(PATH=engine_path(), TRITON_ALWAYS_COMPILE="1")
    # If two back ends claim the card, the engine has no Triton, whatever this says.
    os.environ.pop("TRITON_DEFAULT_BACKEND", None)
    torch.manual_seed(0)
    queries, keys = (torch.randn(2, _SIZE, _SIZE) / 2).half()
    output = torch.full((_SIZE, _SIZE), torch.nan).to("cuda")
    _attention_weights[(1,)](output, queries.to("cuda"), keys.to("cuda"), _SIZE)
    expected = (queries.double() @ keys.double()).softmax(dim=1)
    limit = _TOLERANCE * expected.amax(dim=1, keepdim=True)
    return bool(((output.cpu() - expected).abs() <= limit).all())
