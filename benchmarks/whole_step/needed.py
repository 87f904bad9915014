"""The bound on the work that a load needs, from the model's shapes alone.

Norms, activations, convolutions and sampling count for nothing, since they could be
fused into their neighbours.
"""

from collections import defaultdict

from benchmarks.shapes import INT4_BYTES, Hybrid
from benchmarks.whole_step.bounds import collective_seconds, ideal_seconds
from benchmarks.whole_step.launches import Load, Part

_HALF, _FLOAT = 2, 4
Matrix = tuple[int, int]


def needed_seconds(rank: Hybrid, load: Load) -> dict[Part, float]:
    work = _Work(rank)
    work.attention_layers(rank.attention_layers, load.tokens, load.keys, INT4_BYTES)
    work.delta_layers(load.tokens)
    work.head(1 + load.drafts, _HALF)
    for draft in range(load.drafts):
        # The first draft also takes in the tokens that were verified.
        tokens = 1 if draft else load.tokens
        joining = rank.hidden_size // rank.cards, 2 * rank.hidden_size
        work.multiply(1, joining, tokens, _HALF)
        work.attention_layers(1, tokens, load.keys, _HALF)
        work.head(1, INT4_BYTES)
    return dict(work.seconds)


class _Work:
    def __init__(self, rank: Hybrid) -> None:
        self.seconds: defaultdict[Part, float] = defaultdict(float)
        self._rank = rank

    def attention_layers(
        self, layers: int, tokens: int, keys: int, weight_bytes: float
    ) -> None:
        rank = self._rank
        for matrix in rank.attention_matrices.values():
            self.multiply(layers, matrix, tokens, weight_bytes)
        vectors = 2 * (keys * rank.kv_heads + tokens * rank.heads)
        visible_pairs = tokens * (keys - (tokens - 1) / 2)
        self.seconds[Part.ATTENTION] += layers * ideal_seconds(
            vectors * rank.head_size * _HALF,
            4 * visible_pairs * rank.heads * rank.head_size,
        )
        self._rest_of_layers(layers, tokens, weight_bytes)

    def delta_layers(self, tokens: int) -> None:
        rank, layers = self._rank, self._rank.delta_layers
        for matrix in rank.delta_matrices.values():
            self.multiply(layers, matrix, tokens, INT4_BYTES)
        gates = 2 * rank.delta_value_heads, rank.hidden_size
        self.multiply(layers, gates, tokens, _HALF)
        state = rank.delta_value_heads * rank.delta_head_size**2
        vectors = 2 * tokens * (rank.delta_key_heads + rank.delta_value_heads)
        # A token reads the state with its key, updates it, and reads it with its query.
        self.seconds[Part.GATED_DELTA] += layers * ideal_seconds(
            2 * state * _FLOAT + vectors * rank.delta_head_size * _HALF,
            3 * 2 * tokens * state,
        )
        self._rest_of_layers(layers, tokens, INT4_BYTES)

    def head(self, rows: int, weight_bytes: float) -> None:
        rank = self._rank
        self.multiply(1, rank.head_matrix, rows, weight_bytes)
        self._exchange(1, "all_gather", rows * rank.vocabulary)

    def multiply(
        self, times: int, matrix: Matrix, rows: int, weight_bytes: float
    ) -> None:
        part = Part.FP16_GEMM if weight_bytes == _HALF else Part.INT4_GEMM
        self.seconds[part] += times * _product_seconds(matrix, rows, weight_bytes)

    def _rest_of_layers(self, layers: int, tokens: int, weight_bytes: float) -> None:
        rank = self._rank
        self._exchange(2 * layers, "all_reduce", tokens * rank.hidden_size)
        for name in rank.mlp_matrices:
            self.multiply(layers, rank.dense_matrices[name], tokens, weight_bytes)
        if not rank.experts:
            return
        self.multiply(layers, (rank.experts, rank.hidden_size), tokens, _HALF)
        # The number that tokens reach on average, if they choose evenly.
        reached = rank.experts * (1 - (1 - rank.top_k / rank.experts) ** tokens)
        weights = 3 * rank.mlp_size * rank.hidden_size
        self.seconds[Part.EXPERTS] += layers * ideal_seconds(
            reached * weights * weight_bytes + 2 * tokens * rank.hidden_size * _HALF,
            2 * tokens * rank.top_k * weights,
        )

    def _exchange(self, times: int, name: str, values: int) -> None:
        seconds = collective_seconds(name, values * _HALF, self._rank.cards)
        self.seconds[Part.COLLECTIVES] += times * seconds


def _product_seconds(matrix: Matrix, rows: int, weight_bytes: float) -> float:
    columns, inner = matrix
    moved = columns * inner * weight_bytes + rows * (columns + inner) * _HALF
    return ideal_seconds(moved, 2 * rows * columns * inner)
