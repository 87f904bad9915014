"""What is recorded of a step: its launches, and what each moves and computes."""

from collections import Counter
from dataclasses import dataclass
from enum import Enum

FLOPS_PER_MMA = 4 * 2 * 8 * 8 * 4
CUBLAS_OPS = ("aten::mm", "aten::addmm", "aten::bmm")


class Source(Enum):
    """Whose kernel it is, which decides how its counts are known."""

    OURS = "ours"  # sampled blocks, on the host executor
    TRITON = "Triton"  # sampled programs, in Triton's interpreter
    LIBRARY = "library"  # torch, cuBLAS and upstream's compiled ops: from the tensors
    NCCL = "NCCL"  # from the message's size


class Part(Enum):
    INT4_GEMM = "4-bit GEMM"
    FP16_GEMM = "fp16 GEMM"
    EXPERTS = "experts"
    ATTENTION = "attention"
    GATED_DELTA = "gated delta"
    COLLECTIVES = "collectives"
    OTHER = "other"


# By what a launch's owner has in its name.
_PARTS = {
    Part.INT4_GEMM: ("weight_only_matmul", "dequantize"),
    Part.FP16_GEMM: CUBLAS_OPS,
    Part.EXPERTS: ("expert_matmul", "sort_routes"),
    Part.ATTENTION: ("paged_attention",),
    Part.GATED_DELTA: ("gated_delta", "flash_linear_attention"),
    Part.COLLECTIVES: ("all_reduce", "all_gather"),
}


@dataclass(frozen=True)
class Launch:
    source: Source
    owner: str  # the op, or the module of a Triton kernel
    name: str
    shape: str  # of the first tensor that it is given, or of a product
    # Over all blocks, counting what each loads again. For NCCL, the rank's message.
    loaded_bytes: int = 0
    stored_bytes: int = 0
    input_bytes: int = 0  # counted once
    blocks: int | None = None  # a library does not show its grid
    busy_blocks: int | None = None
    warps_per_block: int = 4
    flops: int = 0  # of products, padding included
    shared_wavefronts: int = 0

    @property
    def part(self) -> Part:
        for part, words in _PARTS.items():
            if any(word in self.owner for word in words):
                return part
        return Part.OTHER


@dataclass(frozen=True)
class Load:
    """A piece of one request's work."""

    name: str
    tokens: int  # that the target has not seen
    keys: int  # the context, with those tokens
    drafts: int = 0


@dataclass(frozen=True)
class Recording:
    load: Load
    launches: Counter[Launch]
    computed_tokens: int  # more than the load's, if the cache misses some of the prefix
