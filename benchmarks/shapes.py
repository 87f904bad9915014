"""The layer shapes of the models that our users run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from vllm.longtail.kernels.testing.attention import Shape

GROUP_SIZE = 128
INT4 = "int4 with zeros"
# For each weight, with its share of a scale and a zero point.
INT4_BYTES = 0.5 + 2.5 / GROUP_SIZE


@dataclass(frozen=True)
class Model:
    name: str
    heads: int
    kv_heads: int
    head_size: int
    hidden_size: int
    mlp_size: int  # of one expert, if there are experts
    experts: int = 0
    top_k: int = 0

    def attention(self, sequences: int, query_tokens: int, keys: int) -> Shape:
        lengths = ((query_tokens, keys),) * sequences
        group = self.heads // self.kv_heads
        return Shape(lengths, self.head_size, self.kv_heads, group)

    def attention_kind(self, cache_dtype: torch.dtype = torch.half) -> str:
        if cache_dtype == torch.half:
            return f"attention, head {self.head_size}"
        return "attention, fp8 cache"

    @property
    def mlp_matrices(self) -> dict[str, tuple[int, int]]:
        """(columns, inner) of each."""
        return {
            "gate and up": (2 * self.mlp_size, self.hidden_size),
            "down": (self.hidden_size, self.mlp_size),
        }


MODELS = (
    Model("Qwen3-8B", 32, 8, 128, 4096, 12288),
    Model("Qwen3-30B-A3B", 32, 4, 128, 2048, 768, experts=128, top_k=8),
    Model("Qwen3.5-27B", 24, 4, 256, 5120, 17408),
    Model("MinerU2.5", 14, 2, 64, 896, 4864),
)
MINERU_VISION = Model("MinerU2.5 vision", 16, 16, 80, 1280, 5120)

PREFILL_TOKENS = 4096
DECODE_BATCHES = ((1, 4096), (1, 131072), (64, 1024))  # (sequences, keys)
FEW_ROWS, MANY_ROWS = (1, 8), (256, 4096)


def decode_cases(
    batches: Sequence[tuple[int, int]] = DECODE_BATCHES,
) -> Iterator[tuple[str, tuple[int, int, torch.dtype]]]:
    """Each batch with an fp16 cache, and the first with an 8-bit one, by name."""
    names = [f"{sequences} x {keys // 1024}K" for sequences, keys in batches]
    for name, batch in zip(names, batches, strict=True):
        yield name, (*batch, torch.half)
    yield f"{names[0]}, fp8", (*batches[0], torch.float8_e4m3fn)


def rows_in_words(rows: int) -> str:
    return "1 row" if rows == 1 else f"{rows:,} rows"
