"""Say whether a trainer's updates have left a worker's model fit to generate."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from vllm.longtail.checkpoint.findings import Finding, describe, name_gaps
from vllm.longtail.common.switches import flag_to_turn_off
from vllm.model_executor.model_loader.reload import weight_update_active
from vllm.model_executor.model_loader.reload.direct import direct_reload_active

if TYPE_CHECKING:
    from vllm.longtail.guard.weights.ledger import Ledger

_ATTRIBUTE = "_longtail_updates"
_OPENING = "The model's weights are not ready, so it would answer wrongly."
_WAY_OUT = f"To generate regardless: {flag_to_turn_off('check_updates')}"

_STILL_DUMMY = Finding(
    "Parameters that still hold dummy values",
    "The engine started with --load-format dummy, and the weight updates since have "
    "left these out. Send them too.",
)
_DISCARDED = Finding(
    "Parameters that a level-2 sleep discarded",
    "Nothing has loaded them since. Send them or call reload_weights after wake_up, "
    "keep frozen ones with --sleep-preserve-parameter-names, or sleep at level 1.",
)
_ZEROED = Finding(
    "Parameters that a reload left partly or wholly blank",
    "A reload replaces each layer that it touches as a whole. Send all of that "
    "layer's tensors in one reload.",
)
_UNFINISHED = (
    "A weight update was started and has not finished. Finish it with "
    "finish_weight_update, or if it failed, send a whole new one."
)


@dataclass
class Updates:
    ledger: Ledger
    judges_tensors: bool
    cause: Finding
    calls_cleared: int | None  # the ledger's count of calls when all was last well
    is_asleep: bool = False

    @staticmethod
    def attach(model: torch.nn.Module, ledger: Ledger, judges_tensors: bool) -> None:
        """Dummy weights pass, for benchmarks, until someone starts to replace them."""
        cause = _STILL_DUMMY if ledger.unfilled() else _ZEROED
        vars(model)[_ATTRIBUTE] = Updates(ledger, judges_tensors, cause, ledger.calls)

    def findings(self) -> list[Finding]:
        ledger = self.ledger
        if ledger.calls == self.calls_cleared:
            return []
        findings = ledger.leftovers.findings() + ledger.unfit()
        if not self.judges_tensors:
            findings = []
        if gaps := ledger.unfilled():
            findings.append(self.cause.about(name_gaps(gaps)))
        else:
            self.cause = _ZEROED
        self.calls_cleared = None if findings else ledger.calls
        return findings


def _updates_of(model: torch.nn.Module) -> Updates | None:
    return vars(model).get(_ATTRIBUTE)


def note_update(model: torch.nn.Module) -> None:
    """An update begins that may write to the parameters without `load_weights`."""
    if updates := _updates_of(model):
        updates.calls_cleared = None


def note_sleep(model: torch.nn.Module, discarded: Collection[int]) -> None:
    if discarded and (updates := _updates_of(model)):
        updates.ledger.discard(discarded)
        updates.cause, updates.is_asleep, updates.calls_cleared = _DISCARDED, True, None


def note_waking(model: torch.nn.Module, tags: list[str] | None) -> None:
    updates = _updates_of(model)
    if updates and updates.is_asleep and (tags is None or "weights" in tags):
        updates.is_asleep = False
        updates.ledger.probe(plant=True)


def objection(worker: Any) -> str | None:
    """Why this worker must not generate. It costs nothing while nothing changes."""
    try:
        model = worker.get_model()
    except NotImplementedError:
        return None
    if (updates := _updates_of(model)) is None:
        return None
    if _is_mid_update(worker, model):
        return describe(_OPENING, [], _UNFINISHED, _WAY_OUT)
    findings = updates.findings()
    return describe(_OPENING, findings, _WAY_OUT) if findings else None


def _is_mid_update(worker: Any, model: torch.nn.Module) -> bool:
    if weight_update_active():
        return direct_reload_active(model) or any(p.is_meta for p in model.parameters())
    # An open session that has not started a reload patches a model that can run.
    return worker.has_incomplete_weight_update() and not worker._weight_update_active
