"""Run functions on a mocked machine, and learn what they made its card do.

with MockedMachine(v100()) as machine:
    record = machine.run(function, argument)
"""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tools.rehearsal import events
from tools.rehearsal.events import Event
from tools.rehearsal.machine import Cards, Machine
from tools.rehearsal.mock import assembly
from tools.rehearsal.warm_process import Environment, ForkError, WarmProcess

# On ROCm, upstream's warm-up has these convert zeros for AITER's sake. It compiles.
_ONLY_WARMED_UP = {
    ("_gather_initial_states_kernel", "bf16"),
    ("_scatter_states_kernel", "bf16"),
}


@dataclass(frozen=True, repr=False)
class Record:
    result: Any
    error: str | None  # a traceback
    log: str
    events: Mapping[str, list[Event]]

    def names(self, kind: str) -> set[str]:
        return {event["name"] for event in self.events.get(kind, ())}

    @property
    def problems(self) -> list[str]:
        """Everything that would have gone wrong on the card."""
        emulated = {
            f"the Triton kernel {kernel['name']} uses {missing}, which the card lacks"
            for kernel in self.events.get("triton", ())
            for missing in kernel["missing_types"]
            if (kernel["name"], missing) not in _ONLY_WARMED_UP
        }
        return [*filter(None, [self.error]), *sorted(self.names("fault") | emulated)]


class MockedMachine(WarmProcess):
    """`tree` is a folder to import vllm from, in place of the installed one."""

    def __init__(self, machine: Machine, tree: Path | None = None) -> None:
        name = f"{machine.card.chip}-other-tree" if tree else machine.card.chip
        prepare = partial(assembly.prepare_process, machine)
        super().__init__(name, prepare, {"HF_HUB_OFFLINE": "1"}, tree)

    def run(
        self,
        function: Callable[..., object],
        /,
        *args: Any,
        cards: Cards | None = None,
        environment: Environment | None = None,
        **kwargs: Any,
    ) -> Record:
        """Call a function in a fork of its own. An exception goes into the record."""
        # Unpickling it may import the engine, which must see the cards by then.
        call = pickle.dumps(partial(function, *args, **kwargs))
        with self.fork(environment) as fork:
            path = fork.folder / "events"
            try:
                result, error = fork.call(assembly.run, call, cards or Cards(), path)
            except ForkError as failure:
                result, error = None, str(failure)
        return Record(result, error, self.log + fork.log, events.read(path))
