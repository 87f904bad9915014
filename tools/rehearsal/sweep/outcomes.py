"""Try an architecture on a mocked machine, and say in a few words what came of it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from tools.rehearsal import plan
from tools.rehearsal.machine import Cards
from tools.rehearsal.mocked_machine import MockedMachine, Record

# The platform's words, up to the end of the reason's first sentence.
_REFUSAL = re.compile(r"cannot run this:\n\s*(.+?)\.(?:\s|$)")
_UNMOCKED_OP = re.compile(r"has no model of (\w+::\w+)\. Add one")
# Triton's kernels for encoders and for latent attention, whose names do not say so.
_TRITONS = {"_fwd_kernel", "_fwd_grouped_kernel_stage1", "latent_prefill_kernel"}
_UNSHRUNK = "it does not shrink"
_LOADING = "Loading safetensors"


class Status(StrEnum):
    RIGHT = "right"
    REFUSED = "refused"
    UNTRIED = "untried"
    FAILS = "**fails**"


@dataclass(frozen=True)
class Outcome:
    status: Status
    # What was checked, or else why nothing was.
    detail: str


def _run(*arguments: Any) -> None:
    # Only the mocked machine may import the engine.
    from tools.rehearsal.sweep.trial import run

    run(*arguments)


def rehearse(
    machine: MockedMachine,
    architecture: str,
    arguments: Mapping[str, Any] | None = None,
    changes: Mapping[str, Any] | None = None,
) -> Record:
    """`arguments` are for the engine, and `changes` are to the shrunk config."""
    arguments = arguments or {}
    cards = Cards(arguments.get("tensor_parallel_size", 1))
    call = _run, architecture, arguments, changes or {}
    return machine.run(*call, cards=cards, environment=plan.ONE_PROCESS)


def judge(record: Record) -> Outcome:
    stages = record.names("stage")
    if "shrunk" not in stages:
        return Outcome(Status.UNTRIED, min(record.names("untried"), default=_UNSHRUNK))
    if not record.problems:
        inputs = ", ".join(sorted(record.names("input"), key="text".__ne__))
        return Outcome(Status.RIGHT, inputs + _other_attention(record))
    refusal = _REFUSAL.search(record.error or "")
    if refusal and len(record.problems) == 1 and _LOADING not in record.log:
        return Outcome(Status.REFUSED, refusal[1])
    if op := _UNMOCKED_OP.search(record.error or ""):
        return Outcome(Status.UNTRIED, f"the mock lacks {op[1]}")
    when = "at a request" if "started" in stages else "at start-up"
    return Outcome(Status.FAILS, when)


def _other_attention(record: Record) -> str:
    kernels = plan.attention_kernels(record) | (record.names("launch") & _TRITONS)
    others = {name for name in kernels if not name.startswith("longtail::")}
    places = {"torch" if name.startswith("aten::") else "Triton" for name in others}
    if not places:
        return ""
    share = "attention" if others == kernels else "some attention"
    return f"; {share} on {' and '.join(sorted(places, key=str.lower))}"
