"""The old interface's helpers for processors that keep a state for each request."""

import inspect
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import torch

from vllm.longtail.logits_processors.batch_update import BatchUpdate, MoveDirectionality
from vllm.longtail.logits_processors.interface import LogitsProcessor
from vllm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from vllm.config import VllmConfig

State = TypeVar("State")
RowFunction = Callable[..., torch.Tensor]


def process_dict_updates(
    req_entries: dict[int, State],
    batch_update: BatchUpdate | None,
    new_state: Callable[[SamplingParams, list[int] | None, list[int]], State | None],
) -> bool:
    """Keep states under their requests' rows, and return whether any was touched.

    `new_state` returns None for a request that needs none.
    """
    if batch_update is None:
        return False
    touched = False

    def exchange(row: int, state: State | None) -> State | None:
        nonlocal touched
        previous = req_entries.pop(row, None)
        if state is not None:
            req_entries[row] = state
        touched |= state is not None or previous is not None
        return previous

    for row in batch_update.removed:
        exchange(row, None)
    for row, params, prompt, output in batch_update.added:
        exchange(row, new_state(params, prompt, output))
    for source, destination, direction in batch_update.moved:
        displaced = exchange(destination, exchange(source, None))
        if direction is MoveDirectionality.SWAP:
            exchange(source, displaced)
    return touched


class AdapterLogitsProcessor(LogitsProcessor):
    """Applies a function of ([prompt,] output, logits) to each request's row."""

    # The engine's other rows only hold a place, for requests that sit this step out.
    rows_in_step: range | None = None

    def __init__(
        self, vllm_config: "VllmConfig", device: torch.device, is_pin_memory: bool
    ) -> None:
        self.req_info: dict[int, RowFunction] = {}

    @abstractmethod
    def new_req_logits_processor(self, params: SamplingParams) -> RowFunction | None:
        """This request's function, or None to leave its logits alone."""

    def _new_state(
        self, params: SamplingParams, prompt: list[int] | None, output: list[int]
    ) -> RowFunction | None:
        function = self.new_req_logits_processor(params)
        if function is None:
            return None
        if len(inspect.signature(function).parameters) == 3:
            return partial(function, prompt, output)
        return partial(function, output)

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        process_dict_updates(self.req_info, batch_update, self._new_state)

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        for index, function in self.req_info.items():
            if self.rows_in_step is not None and index not in self.rows_in_step:
                continue
            row = logits[index]
            if (result := function(row)) is not row:
                row.copy_(result)
        return logits
