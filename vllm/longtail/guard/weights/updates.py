"""Say whether a trainer's updates have left a worker's model fit to generate."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from vllm.longtail.checkpoint.findings import Finding, describe, name_gaps
from vllm.longtail.common.switches import flag_to_turn_off

if TYPE_CHECKING:
    from vllm.longtail.guard.weights.ledger import Ledger

_ATTRIBUTE = "_longtail_updates"
# On the worker, whose hooks leave the model alone unless a sleep discards its weights.
_UPDATE_BEGUN = "_longtail_update_begun"
_ASLEEP = "_longtail_discarded_ledger"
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
    checks_tensors: bool
    cause: Finding
    calls_checked: int | None  # `ledger.calls` at the last check that found no fault

    def __reduce__(self) -> tuple[Any, ...]:
        """No worker serves a copy of the model, so a copy has nothing to check."""
        return type(None), ()

    @staticmethod
    def attach(model: torch.nn.Module, ledger: Ledger, checks_tensors: bool) -> None:
        """Dummy weights pass, for benchmarks, until someone starts to replace them."""
        cause = _STILL_DUMMY if ledger.unfilled() else _ZEROED
        vars(model)[_ATTRIBUTE] = Updates(ledger, checks_tensors, cause, ledger.calls)

    def findings(self) -> list[Finding]:
        ledger = self.ledger
        if ledger.calls == self.calls_checked:
            return []
        findings = ledger.leftovers.findings() + ledger.overflows()
        if not self.checks_tensors:
            findings = []
        if gaps := ledger.unfilled():
            findings.append(self.cause.about(name_gaps(gaps)))
        else:
            self.cause = _ZEROED
        self.calls_checked = None if findings else ledger.calls
        return findings


def _updates_of(model: torch.nn.Module) -> Updates | None:
    return vars(model).get(_ATTRIBUTE)


def note_update(worker: object) -> None:
    """An update begins that may write to the parameters without `load_weights`."""
    vars(worker)[_UPDATE_BEGUN] = True


def note_sleep(worker: Any, discarded: Collection[int]) -> None:
    if discarded and (updates := _updates_of(worker.get_model())):
        updates.ledger.discard(discarded)
        updates.cause, updates.calls_checked = _DISCARDED, None
        vars(worker)[_ASLEEP] = updates.ledger


def note_waking(worker: object, tags: list[str] | None) -> None:
    wakes_weights = tags is None or "weights" in tags
    if wakes_weights and (ledger := vars(worker).pop(_ASLEEP, None)):
        ledger.probe(with_canary=True)


def why_not_ready(worker: Any) -> str | None:
    """Why this worker must not generate. It costs nothing while nothing changes."""
    try:
        model = worker.get_model()
    except NotImplementedError:
        return None
    if (updates := _updates_of(model)) is None:
        return None
    if vars(worker).pop(_UPDATE_BEGUN, False):
        updates.calls_checked = None
    if _is_mid_update(worker, model):
        return describe(_OPENING, [], _UNFINISHED, _WAY_OUT)
    findings = updates.findings()
    return describe(_OPENING, findings, _WAY_OUT) if findings else None


def _is_mid_update(worker: Any, model: torch.nn.Module) -> bool:
    # The loaders import this module, and the worker may import it before them.
    from vllm.model_executor.model_loader.reload import weight_update_active
    from vllm.model_executor.model_loader.reload.direct import direct_reload_active

    if weight_update_active():
        return direct_reload_active(model) or any(p.is_meta for p in model.parameters())
    # An open update that has started no reload edits weights in place, and the model
    # can run meanwhile. An incomplete update that is no longer open has failed.
    return worker.has_incomplete_weight_update() and not worker._weight_update_active
