"""How the old interface describes a change in the batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from vllm.sampling_params import SamplingParams


class MoveDirectionality(Enum):
    UNIDIRECTIONAL = auto()
    SWAP = auto()


RemovedRequest = int
# The row, the parameters, the prompt, and the output, which grows in place.
AddedRequest = tuple[int, SamplingParams, list[int] | None, list[int]]
MovedRequest = tuple[int, int, MoveDirectionality]


@dataclass(frozen=True)
class BatchUpdate:
    """Applied in this order. An added request replaces whatever had its row."""

    batch_size: int
    removed: Sequence[RemovedRequest]
    added: Sequence[AddedRequest]
    moved: Sequence[MovedRequest]


@dataclass(eq=False)
class Request:
    params: SamplingParams
    prompt_length: int
    prompt: list[int] = field(default_factory=list)
    output: list[int] = field(default_factory=list)
    copied: int = 0  # tokens that are in those lists, or on their way

    def extend(self, tokens: list[int]) -> None:
        missing = self.prompt_length - len(self.prompt)
        self.prompt.extend(tokens[:missing])
        self.output.extend(tokens[missing:])


def update_between(before: list[Request], after: list[Request]) -> BatchUpdate | None:
    """What turns one batch into the other, using only the rows that either has."""
    if before == after:
        return None
    goals = {request: row for row, request in enumerate(after)}
    rows = {row: request for row, request in enumerate(before) if request in goals}
    staying = set(rows.values())

    free = (row for row in range(len(after)) if row not in rows)
    added: list[AddedRequest] = []
    for request in after:
        if request not in staying:
            row = next(free)
            rows[row] = request
            added.append((row, request.params, request.prompt, request.output))
    removed = [row for row in reversed(range(len(before))) if row not in rows]

    moved: list[MovedRequest] = []
    for row in [row for row in rows if row >= len(after)]:
        gap = next(free)
        rows[gap] = rows.pop(row)
        moved.append((row, gap, MoveDirectionality.UNIDIRECTIONAL))
    for row in range(len(after)):
        while (goal := goals[rows[row]]) != row:
            rows[row], rows[goal] = rows[goal], rows[row]
            moved.append((row, goal, MoveDirectionality.SWAP))
    return BatchUpdate(len(after), removed, added, moved)
