"""A coding agent's loads, recorded on the mocked V100."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from benchmarks.shapes import AGENT_PREFILL_TOKENS, Hybrid
from benchmarks.whole_step.launches import Load, Recording
from tools.base.errors import BuildError
from tools.rehearsal.machine import Cards
from tools.rehearsal.mocked_machine import MockedMachine
from tools.rehearsal.plan import ONE_PROCESS

LOADS = (
    Load("decode at 8K", 1, 8192),
    Load("16 new tokens on 64K", 16, 65536),
    Load("prefill of 8K", AGENT_PREFILL_TOKENS, AGENT_PREFILL_TOKENS),
    Load("four drafts at 8K", 5, 8192, drafts=4),
)


def record(
    v100: MockedMachine, model: Hybrid, cards: int, loads: Sequence[Load] = LOADS
) -> list[Recording]:
    recordings = []
    for _, group in groupby(loads, lambda load: load.drafts):
        call = _record_in_fork, model, cards, list(group)
        run = v100.run(*call, cards=Cards(cards), environment=ONE_PROCESS)
        if run.problems:
            raise BuildError("\n".join([f"{model.name} did not run:", *run.problems]))
        recordings += run.result
    return recordings


def _record_in_fork(*arguments: Any) -> list[Recording]:
    # Only the mocked machine may import the engine.
    from benchmarks.whole_step import engine

    return engine.record(*arguments)
