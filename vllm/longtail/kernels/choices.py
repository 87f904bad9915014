"""What this process has learnt about the kernels on its card.

tuning/ fills this before the first forward pass. While it is empty, the built-in
choices hold. Read it only inside an op: torch.compile would freeze a branch on it.
"""

from bisect import bisect_left
from collections.abc import Mapping

from vllm.longtail.common.switches import flag_to_turn_off

# Each is timed, and its choice also serves the counts between it and the one before.
ROW_COUNTS = (1, 2, 4, *range(8, 128, 8), 128, 256, 512, 1024, 2048, 4096)
TRITON_ATTENTION, TRITON_EXPERTS = "triton_attention", "triton_experts"
TRITON_LATENT = "triton_latent"

_failures: dict[str, str] = {}
_timed: dict[tuple[str, int], str] = {}


def reset() -> None:
    _failures.clear()
    _timed.clear()


def add_failures(failures: Mapping[str, str]) -> None:
    """Each kernel's name, and the end of a sentence that says what it did."""
    _failures.update(failures)


def add_timed(shape: str, rows: int, variant: str) -> None:
    _timed[shape, rows] = variant


def has_failures() -> bool:
    return bool(_failures)


def has_failed(name: str) -> bool:
    return name in _failures


def failure(*names: str) -> str | None:
    """For an error message: what the first of these kernels that failed did."""
    name = next((name for name in names if name in _failures), None)
    return name and (
        f"{name} {_failures[name]} in its check on this card. `vllm doctor` repeats "
        f"the check, and {flag_to_turn_off('check_kernels')} skips it"
    )


def failure_in(kind: str) -> str | None:
    """The same, for a kernel whose name goes on with the sizes that were checked."""
    return failure(*(name for name in _failures if name.startswith(kind)))


def row_count_for(rows: int) -> int:
    return ROW_COUNTS[min(bisect_left(ROW_COUNTS, rows), len(ROW_COUNTS) - 1)]


def timed(shape: object, rows: int) -> str | None:
    """The variant that beat the built-in one. A shape is known by its text."""
    return _timed.get((str(shape), row_count_for(rows))) if _timed else None
