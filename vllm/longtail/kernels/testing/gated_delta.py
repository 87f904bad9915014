"""Inputs for `gated_delta_prefill`, and its results token by token."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch.nn.functional import normalize, softplus

from vllm.longtail.kernels.gated_delta import HEAD_SIZE
from vllm.longtail.kernels.testing.seeded import Seeded


@dataclass(frozen=True)
class DeltaShape:
    lengths: tuple[int, ...]
    key_heads: int = 1
    value_heads: int = 2
    # The typical -log of what a token leaves of the state. At 0.02 the last chunks
    # still depend on the first.
    decay_rate: float = 0.02
    beta_logit: float = 0.0  # beta is the sigmoid of this plus unit noise
    # The size of each key's own part, beside a part that all keys share. With None
    # they share nothing.
    key_spread: float | None = None
    magnitude: float = 1.0  # of the values and of the initial state
    has_initial_state: bool = True

    @property
    def flops(self) -> int:
        """A token multiplies a state by a key and by a query, and adds to it."""
        return 3 * 2 * sum(self.lengths) * self.value_heads * HEAD_SIZE**2


class DeltaResult(NamedTuple):
    output: torch.Tensor  # [tokens, value heads, head size]
    final_state: torch.Tensor  # [sequences, value heads, value dims, key dims]


class DeltaBatch:
    """Packed sequences, with queries and keys of unit length as a layer makes them."""

    def __init__(self, shape: DeltaShape, device: str = "cpu", seed: int = 0) -> None:
        self.shape, self.device = shape, device
        random = Seeded(device, seed)
        starts = list(accumulate(shape.lengths, initial=0))
        self.token_spans = [slice(*pair) for pair in pairwise(starts)]
        self.query_start_loc = torch.tensor(starts, dtype=torch.int32, device=device)
        self.scale = HEAD_SIZE**-0.5

        tokens, heads = starts[-1], shape.value_heads
        query, key = random.normal(2, tokens, shape.key_heads, HEAD_SIZE).float()
        if shape.key_spread is not None:
            key = shape.key_spread * key + random.normal(shape.key_heads, HEAD_SIZE)
        # A query that resembles its key recalls something.
        self.query = normalize(query + key, dim=-1).half()
        self.key = normalize(key, dim=-1).half()
        self.value = shape.magnitude * random.normal(tokens, heads, HEAD_SIZE)
        decay, beta = random.normal(2, tokens, heads).float()
        self.log_decay = -shape.decay_rate * softplus(2 * decay)
        self.beta = torch.sigmoid(shape.beta_logit + beta)

        self.state_shape = (len(shape.lengths), heads, HEAD_SIZE, HEAD_SIZE)
        self.initial_state: torch.Tensor | None = None
        if shape.has_initial_state:
            # The factor gives it more bits than fp16 holds.
            noise = random.normal(*self.state_shape).float()
            self.initial_state = 0.3 * shape.magnitude * noise

    def new_result(self) -> DeltaResult:
        return DeltaResult(
            torch.full_like(self.value, torch.nan),
            torch.full(self.state_shape, torch.nan, device=self.device),
        )

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The op's, from `query` to `initial_state`."""
        inputs = self.query, self.key, self.value, self.log_decay, self.beta
        return *inputs, self.query_start_loc, self.scale, self.initial_state

    def run(self, result: DeltaResult, **options: object) -> DeltaResult:
        torch.ops.longtail.gated_delta_prefill(*result, *self.arguments, **options)
        return result

    def reference(self, most_tokens: int | None = None) -> DeltaResult:
        """The recurrence in fp64 on the CPU, over so many tokens of each sequence."""
        group = self.shape.value_heads // self.shape.key_heads
        query, key = (
            each.cpu().double().repeat_interleave(group, dim=1)[..., None]
            for each in (self.query, self.key)
        )
        value = self.value.cpu().double()[..., None]
        decay = self.log_decay.cpu().double().exp()[..., None, None]
        beta = self.beta.cpu().double()[..., None, None]
        states = torch.zeros(self.state_shape, dtype=torch.double, device="cpu")
        if self.initial_state is not None:
            states.copy_(self.initial_state)
        output = torch.zeros_like(value)
        for state, span in zip(states, self.token_spans, strict=True):
            for token in range(span.start, span.stop)[:most_tokens]:
                state *= decay[token]
                update = beta[token] * (value[token] - state @ key[token])
                state.baddbmm_(update, key[token].mT)
                output[token] = state @ query[token]
        return DeltaResult(self.scale * output[..., 0], states)
