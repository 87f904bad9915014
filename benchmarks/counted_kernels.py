"""What the host executor's counters say of our kernels, in either family."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from benchmarks.sass_model import LoopBound
from benchmarks.shapes import Model
from tools.kernels import build
from tools.kernels.executor import Executor
from vllm.longtail import kernels
from vllm.longtail.kernels.testing.attention import Batch, Shape
from vllm.longtail.kernels.testing.matmul import DenseProduct
from vllm.longtail.kernels.variants import Variant

SECTOR_BYTES = 32


@dataclass(frozen=True)
class Estimate:
    """What the pipes allow, and the facts about latency that this ignores."""

    rate: float  # FLOPs or bytes per second
    bound: LoopBound
    spills: bool
    bank_conflicts: int
    warps: int  # resident on a multiprocessor
    prefetch_distance: float
    read_ratio: float | None = None  # bytes read, in whole sectors, over bytes needed
    scratch_ratio: float | None = None  # bytes written and read back, likewise
    busy_blocks: int | None = None


def attention_kernel(names: Sequence[str], kernel: str, variant: str) -> int:
    """Which of the mangled names is the variant's prefill or decode kernel."""
    head, cache, *options = variant.split("_")
    chunk = "Half8" if cache == "fp16" else "Byte8"
    if kernel == "prefill_attention" and "overlapped" in options:
        kernel += "_overlapped"
    pattern = re.compile(rf"{kernel}ILi(\d+)ENS_5{chunk}ELb{'adjusted' in options:d}E")
    # On GCN some head sizes share a wider one's decode kernel.
    return min(
        (int(found[1]), index)
        for index, each in enumerate(names)
        if (found := pattern.search(each)) and int(found[1]) >= int(head[4:])
    )[1]


def load_on_executor(family: str) -> Executor:
    if not kernels.is_loaded():
        torch.ops.load_library(build.build_for_host(family=family))
    kernels.load(family)  # fails if the process holds the other family
    return Executor()


class CountedKernels(ABC):
    def __init__(self, family: str) -> None:
        self._executor = load_on_executor(family)

    def prefill(self, model: Model, variant: str | None = None) -> Estimate:
        """Whole tiles with no mask: the steady state of a long prompt."""
        rows, keys = 256, 128
        shape = Shape(((rows, keys),), model.head_size, group=1, causal=False)
        self._attend(Batch(shape), variant=variant)
        flops = 4 * rows * keys * model.head_size
        return self._attention("prefill_attention", flops)

    def decode(
        self, model: Model, sequences: int, keys: int, cache_dtype: torch.dtype
    ) -> Estimate:
        batch = Batch(
            replace(model.attention(sequences, 1, keys), cache_dtype=cache_dtype)
        )
        output = self._attend(batch, batch.kv_cache)
        needed = (
            sequences
            * keys
            * model.kv_heads
            * 2
            * model.head_size
            * cache_dtype.itemsize
        )
        traffic = self._executor.traffic("decode_attention")
        splits = traffic.busy_blocks // (sequences * model.kv_heads)
        scratch = 0 if splits == 1 else 2 * splits * 4 * output.numel()
        return replace(
            self._attention("decode_attention", needed),
            read_ratio=traffic.loaded_sectors * SECTOR_BYTES / needed,
            scratch_ratio=scratch / needed,
            busy_blocks=traffic.busy_blocks,
        )

    def _attend(
        self, batch: Batch, *watched: torch.Tensor, variant: str | None = None
    ) -> torch.Tensor:
        self._executor.reset(count_traffic=True)
        self._executor.watch(*watched)
        return batch.attend(batch.query.new_empty(batch.query.shape), variant=variant)

    def _multiply(self, product: DenseProduct, variant: str | None = None) -> None:
        self._executor.reset(count_traffic=True)
        self._executor.watch(*filter(torch.is_tensor, product.weights.tensors))
        product.run(product.new_output(), variant=variant)

    @abstractmethod
    def _attention(self, name: str, work: float) -> Estimate:
        """The estimate for the launch just counted, which did `work`."""

    @staticmethod
    def _matmul_variant(names: Sequence[str], variant: Variant) -> int:
        """Which of the mangled names is the variant's kernel.

        The types in csrc/quant are named as the variant is: Int4 and Rows64Wide for
        int4_rows64_wide. The few-row kernel has no type for its format.
        """
        words = variant.name.removesuffix("_bf16").split("_")
        format, *tiling = (word.capitalize() for word in words)
        pattern = re.compile(rf"(\d{format}E|FewRowTiling).*\d{''.join(tiling)}[IE]")
        [index] = (index for index, each in enumerate(names) if pattern.search(each))
        return index
