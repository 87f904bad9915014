"""The record of which of a model's parameters are loaded, through updates and sleep."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from vllm.longtail.checkpoint.findings import Finding
from vllm.longtail.guard.weights.filling import (
    Filling,
    first_names,
    forget_shards,
    slots_of,
)
from vllm.longtail.guard.weights.leftovers import Leftovers
from vllm.longtail.guard.weights.watcher import Watcher, Weights, storage_of
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

_ATTRIBUTE = "_longtail_ledger"
# Written to blank memory, so that loading zeros into it shows as a change. In every
# dtype these bytes are a small finite number, which no trainer is likely to send.
_CANARY = 0x15

_TOO_LARGE = Finding(
    "Weights that do not fit fp16, whose largest value is 65504",
    "The model needs a wider type: use --dtype bfloat16, or float32 on a card without "
    "it. If the value is inf or nan, the checkpoint itself is damaged.",
)


@dataclass
class _DirectReload:
    """A reload that views each parameter's memory in the checkpoint's layout."""

    marked: set[str]  # upstream's live record of what has been loaded, by any means
    reported: set[str] = field(default_factory=set)  # through `load_weights`
    touched: set[torch.nn.Module] = field(default_factory=set)


class _WatchedLoad:
    """Wraps one model's `load_weights`, to record each call in its ledger."""

    def __init__(self, model: Any) -> None:
        self._model, self._load_weights = model, model.load_weights
        functools.update_wrapper(self, model.load_weights)

    def __call__(self, weights: Weights, *args: Any, **kwargs: Any) -> Any:
        def load(weights: Weights) -> Any:
            return self._load_weights(weights, *args, **kwargs)

        ledger = Ledger.of(self._model)
        return ledger.record(load, weights) if ledger else load(weights)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copied as a bound method is, so a copy of the model gets its own method."""
        return getattr, (self._model, "load_weights")


class Ledger:
    def __init__(self, model: torch.nn.Module, leftovers: Leftovers) -> None:
        self.leftovers = leftovers
        self.calls = 0
        self.has_returned = False
        self.failed_at: str | None = None  # the tensor on which a call last raised
        self.peaks: dict[str, float] = {}
        self._model = model
        self._slots = slots_of(model)
        self._first_names = first_names(self._slots)
        self._required = {
            name for name in self._first_names.values() if self._slots[name].is_required
        }
        self._pending: dict[str, Filling] = {}
        # The first bytes of pending parameters. If they change, a weight transfer
        # engine has written to the parameter without calling `load_weights`.
        self._probes: dict[str, torch.Tensor] = {}
        self._direct: _DirectReload | None = None
        self._mark_pending(self._required)
        vars(model)[_ATTRIBUTE] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """It describes this model's memory, so a copy of the model has no ledger."""
        return type(None), ()

    @staticmethod
    def of(model: torch.nn.Module) -> Ledger | None:
        return vars(model).get(_ATTRIBUTE)

    def watch(self) -> None:
        """Trainers call `load_weights` directly, so no hook in upstream sees them."""
        if not isinstance(self._model.load_weights, _WatchedLoad):
            vars(self._model)["load_weights"] = _WatchedLoad(self._model)

    def close(self) -> None:
        del vars(self._model)[_ATTRIBUTE]

    def record(self, load: Callable[[Weights], Any], weights: Weights) -> Any:
        self.calls += 1
        if (marked := vars(self._model).get("_loaded_params")) is None:
            self._direct = None
        elif self._direct is None or self._direct.marked is not marked:
            self._direct = _DirectReload(marked)
        before = {
            name: tensor
            for name, slot in self._slots.items()
            if (tensor := slot.tensor) is not None
        }
        storages = {name: storage_of(tensor) for name, tensor in before.items()}
        blank = [
            n for n in self._required & before.keys() if self._is_blank(n, before[n])
        ]
        for name in before:
            forget_shards(self._slots[name])
        watcher = Watcher(before, self.leftovers.sources)
        reported = None
        try:
            with watcher:
                reported = load(watcher.follow(weights, self.leftovers.inspect))
                if isinstance(reported, Iterator):  # it loads as it is consumed
                    reported = list(reported)
            self.has_returned, watcher.loading = True, None
            return reported
        finally:
            self.failed_at = watcher.loading
            self._note_peaks(watcher.peaks)
            touched = {self._slots[name].module for name in watcher.writes}
            self._mark_pending(
                [name for name in blank if self._slots[name].module in touched]
            )
            # The watcher misses some writes, so the names returned count as loaded too.
            reported_names = {
                name.replace(".base_layer.", ".") for name in reported or ()
            }
            if self._direct:
                self._direct.reported.update(reported or ())
                self._direct.touched |= touched
            for name, tensor in before.items():
                if (filling := self._pending.get(self._first_names[name])) and (
                    name in watcher.writes
                    or name in reported_names
                    or self._was_replaced(name, tensor, storages[name])
                ):
                    filling.add(tensor, watcher.writes.get(name, ()))

    def _is_blank(self, name: str, tensor: torch.Tensor) -> bool:
        """Whether a reload has discarded the parameter's values and loaded none yet."""
        module = self._slots[name].module
        if tensor.is_meta:  # a layerwise reload starts a layer from zeros
            return not get_layerwise_info(module).load_numel
        is_repacked = tensor.itemsize == 1 or not tensor.is_floating_point()
        is_padded = getattr(tensor, "fill_on_reload", False)
        is_lost = is_repacked or is_padded
        return bool(self._direct and is_lost and module not in self._direct.touched)

    def _was_replaced(self, name: str, tensor: torch.Tensor, storage: int) -> bool:
        now = self._slots[name].tensor
        return not tensor.is_meta and (now is None or storage_of(now) != storage)

    def _note_peaks(self, peaks: dict[str, float | None]) -> None:
        for name, peak in peaks.items():
            if peak is None:
                self.peaks.pop(name, None)
            else:
                self.peaks[name] = peak

    def _mark_pending(self, names: Collection[str]) -> None:
        for name in names:
            self._pending[name] = Filling(self._slots[name])
            self._probes.pop(name, None)

    def drop_removed(self) -> None:
        """A model may delete a part that its checkpoint turns out not to have."""
        kept = {slot.module for slot in slots_of(self._model).values()}
        for name in [n for n in self._required if self._slots[n].module not in kept]:
            self._stop_requiring(name)

    def note_ties(self) -> None:
        """Upstream ties a head to the embedding if the two load as equal."""
        for name, first in first_names(self._slots).items():
            if first != name and self._slots[name].tensor is not None:
                self._first_names[name] = first
                self._stop_requiring(name)

    def accept_as_loaded(self) -> None:
        """An update need not load a parameter that start-up left unloaded."""
        for name in self.unfilled() if self.calls else ():
            self._stop_requiring(name)
        self._pending.clear()

    def _stop_requiring(self, name: str) -> None:
        self._required.discard(name)
        self._pending.pop(name, None)

    def discard(self, storages: Collection[int]) -> None:
        """The memory at these addresses is about to lose its contents."""
        self._direct = None
        self._mark_pending(
            [
                name
                for name in self._required
                if (holder := self._slots[name].holder) is not None
                and holder.untyped_storage().data_ptr() in storages
            ]
        )

    @torch.inference_mode()
    def probe(self, *, with_canary: bool = False) -> None:
        """Sample each pending parameter, to notice a direct write to it later."""
        for name, filling in self._pending.items():
            if filling.is_begun or name in self._probes:
                continue
            if (sample := filling.slot.first_bytes) is not None:
                if with_canary:
                    sample.fill_(_CANARY)
                self._probes[name] = sample.cpu().clone()

    def unfilled(self) -> dict[str, list[str]]:
        """By parameter, its missing parts. An empty list stands for all of it."""
        bypassed = self._filled_by_other_means()
        gaps = {}
        for name, filling in self._pending.items():
            parts = filling.missing_parts()
            if (parts or not filling.is_begun) and name not in bypassed:
                gaps[name] = parts
        self._pending = {name: self._pending[name] for name in gaps}
        return gaps

    def _filled_by_other_means(self) -> set[str]:
        """The parameters that were written without a call of `load_weights`."""
        # A direct reload repacks every parameter, which changes all the samples. Its
        # own record of loaded names is used in their place.
        if direct := self._direct:
            is_bypassed = direct.marked - direct.reported
            names = direct.marked if is_bypassed else ()
            return {self._first_names.get(name, name) for name in names}
        watched = {f.slot.module for f in self._pending.values() if f.is_begun}
        for name, filling in self._pending.items():
            if filling.slot.module in watched:
                self._probes.pop(name, None)
        waiting = {n: f.slot for n, f in self._pending.items() if not f.is_begun}
        changed = {
            name
            for name, slot in waiting.items()
            if name in self._probes
            and (sample := slot.first_bytes) is not None
            and not torch.equal(sample.cpu(), self._probes[name])
        }
        # A parameter with no memory of its own cannot be sampled. Once others have been
        # written directly, it is assumed that it has been too.
        if changed:
            changed |= {name for name, slot in waiting.items() if slot.holder is None}
        return changed

    def overflows(self) -> list[Finding]:
        names = [f"{name} (reaches {peak:g})" for name, peak in self.peaks.items()]
        return [_TOO_LARGE.about(names)] if names else []
