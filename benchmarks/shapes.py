"""The layer shapes of the models that our users run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch

from vllm.longtail.kernels.testing.attention import Shape

GROUP_SIZE = 128
INT4 = "int4 with zeros"
# For each weight, with its share of a scale and a zero point.
INT4_BYTES = 0.5 + 2.5 / GROUP_SIZE


@dataclass(frozen=True)
class Format:
    name: str
    quantization: str  # as kernels/testing/matmul.py names it
    group_size: int | None  # None for a whole row
    bytes_per_weight: float  # in the checkpoint, with its share of a group's scale


AWQ = Format("4-bit", INT4, GROUP_SIZE, INT4_BYTES)
NVFP4 = Format("NVFP4", "nvfp4", 16, 0.5 + 1 / 16)
FP16 = Format("fp16", "fp16", None, 2)
W8A8 = Format("W8A8", "int8", None, 1)
FP8 = Format("FP8", "fp8", GROUP_SIZE, 1)
OTHER_FORMATS = (
    NVFP4,
    Format("MXFP4", "mxfp4", 32, 0.5 + 1 / 32),
    Format("W4A8", "int4", GROUP_SIZE, 0.5 + 2 / GROUP_SIZE),
    W8A8,
    FP8,
)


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


@dataclass(frozen=True, kw_only=True)
class Hybrid(Model):
    """A Qwen3.5, in which three layers of four have gated delta for attention."""

    layers: int
    vocabulary: int
    delta_key_heads: int
    delta_value_heads: int
    delta_head_size: int = 128
    shared_expert_size: int = 0
    cards: int = 1

    def on_cards(self, cards: int) -> "Hybrid":
        """One rank's part under tensor parallelism."""
        return replace(
            self,
            name=f"{self.name}, {cards_in_words(cards)}",
            heads=self.heads // cards,
            kv_heads=max(1, self.kv_heads // cards),
            mlp_size=self.mlp_size // cards,
            vocabulary=self.vocabulary // cards,
            delta_key_heads=self.delta_key_heads // cards,
            delta_value_heads=self.delta_value_heads // cards,
            shared_expert_size=self.shared_expert_size // cards,
            cards=cards,
        )

    @property
    def attention_layers(self) -> int:
        return self.layers // 4

    @property
    def delta_layers(self) -> int:
        return self.layers - self.attention_layers

    @property
    def attention_matrices(self) -> dict[str, tuple[int, int]]:
        """Each query head comes with a gate of the same size."""
        columns = 2 * (self.heads + self.kv_heads) * self.head_size
        return {
            "attention in": (columns, self.hidden_size),
            "attention out": (self.hidden_size, self.heads * self.head_size),
        }

    @property
    def delta_matrices(self) -> dict[str, tuple[int, int]]:
        keys = self.delta_key_heads * self.delta_head_size
        values = self.delta_value_heads * self.delta_head_size
        return {
            "delta in": (2 * (keys + values), self.hidden_size),
            "delta out": (self.hidden_size, values),
        }

    @property
    def dense_matrices(self) -> dict[str, tuple[int, int]]:
        """Those that every token meets: all but the routed experts and the head."""
        size = self.shared_expert_size if self.experts else self.mlp_size
        mlp = replace(self, mlp_size=size).mlp_matrices
        return mlp | self.attention_matrices | self.delta_matrices

    @property
    def head_matrix(self) -> tuple[int, int]:
        return self.vocabulary, self.hidden_size


def cards_in_words(cards: int) -> str:
    return "1 card" if cards == 1 else f"{cards} cards"


QWEN_27B = Hybrid(
    *("Qwen3.5-27B", 24, 4, 256, 5120, 17408),
    layers=64,
    vocabulary=248320,
    delta_key_heads=16,
    delta_value_heads=48,
)
QWEN_35B = Hybrid(
    *("Qwen3.5-35B-A3B", 16, 2, 256, 2048, 512),
    experts=256,
    top_k=8,
    layers=40,
    vocabulary=248320,
    delta_key_heads=16,
    delta_value_heads=32,
    shared_expert_size=512,
)
HYBRIDS = (QWEN_27B, QWEN_35B)
CARDS = (1, 2, 4)
RANKS = tuple(model.on_cards(cards) for model in HYBRIDS for cards in CARDS)

MODELS = (
    Model("Qwen3-8B", 32, 8, 128, 4096, 12288),
    Model("Qwen3-30B-A3B", 32, 4, 128, 2048, 768, experts=128, top_k=8),
    QWEN_27B,
    Model("MinerU2.5", 14, 2, 64, 896, 4864),
)
MINERU_VISION = Model("MinerU2.5 vision", 16, 16, 80, 1280, 5120)

PREFILL_TOKENS = 4096
DECODE_BATCHES = ((1, 4096), (1, 131072), (64, 1024))  # (sequences, keys)
FEW_ROWS, MANY_ROWS = (1, 8), (256, 4096)

# A coding agent's work, for each of RANKS. The pairs are (new tokens, keys).
AGENT_PREFILL_TOKENS = 8192
SHORT_TURNS = tuple((new, keys) for new in (16, 100) for keys in (8192, 131072))
# The last accepted token, and four or eight drafts.
VERIFICATIONS = tuple((new, keys) for new in (5, 9) for keys in (8192, 65536))
# 40 and 72 rows are eight such requests at once.
MIDDLE_ROWS = (16, 32, 40, 72, 100)


def decode_cases(
    batches: Sequence[tuple[int, int]] = DECODE_BATCHES,
) -> Iterator[tuple[str, tuple[int, int, torch.dtype]]]:
    """Each batch with an fp16 cache, and the first with an 8-bit one, by name."""
    names = [f"{sequences} x {keys // 1024}K" for sequences, keys in batches]
    for name, batch in zip(names, batches, strict=True):
        yield name, (*batch, torch.half)
    yield f"{names[0]}, fp8", (*batches[0], torch.float8_e4m3fn)


def format_cases() -> Iterator[tuple[Format, Model, int, int, int, str]]:
    """Each other format at few rows, in a dense layer and in experts with few inputs.

    With the columns, the inner size, the rows, and the case's name.
    """
    matrices = (MODELS[0], "gate and up"), (MODELS[1], "down")
    for format, (model, name), rows in product(OTHER_FORMATS, matrices, FEW_ROWS):
        case = f"{format.name}, {model.name} {name}, {rows}"
        yield format, model, *model.mlp_matrices[name], rows, case


def rows_in_words(rows: int) -> str:
    return "1 row" if rows == 1 else f"{rows:,} rows"
