"""Tensor names as trainers' wrappers and other releases of transformers save them.

A name is some nesting, a part of the model, and the tensor within that part:
`model.language_model.` + `visual.` + `blocks.0.norm1.weight`. Only the nesting is
ever changed.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from .report import Kind, Repair

# From torch.compile, FSDP and its checkpointing, Lightning, PEFT, TRL and DDP.
_WRAPPERS = re.compile(
    r"(?<![^.])(?:_orig_mod|_\w+_wrapped_module|_fpw_module|_forward_module"
    r"|base_model\.model|base_layer|pretrained_model|module)\."
)
_PREFIX = re.compile(
    r"(?:(?:model|language_model)\.)*(?P<part>[^.]+\.?)(?:vision_model\.)?"
)
_NESTINGS = (
    *("", "model.", "language_model.model.", "model.language_model."),
    "language_model.",
)
# Parts that a trainer adds, and towers under a config that is for text alone.
_VALUE_HEADS = ("v_head.", "value_head.")
_TOWERS = (
    *("visual.", "vision_tower.", "vision_model.", "multi_modal_projector."),
    *("audio_tower.", "embed_vision.", "embed_audio."),
)
_SHOWN = 3


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def without_nesting(name: str) -> str:
    """The same for one tensor, whichever release or wrapper saved it."""
    prefix, rest = _split(unwrapped(name))
    return _part(prefix) + rest


def _split(name: str) -> tuple[str, str]:
    match = _PREFIX.match(name)
    return (match[0], name[match.end() :]) if match else ("", name)


def _part(prefix: str) -> str:
    match = _PREFIX.match(prefix)
    return match["part"] if match else prefix


@dataclass(frozen=True)
class Places:
    """Where a model can take tensors."""

    # Of its modules, parameters and buffers.
    paths: Collection[str]
    # Of modules that another stage runs, or that are switched off.
    absent: Collection[str] = ()
    # The model's own renaming. None is for a tensor that it does without.
    mapper: Callable[[str], str | None] = lambda name: name
    is_text_only: bool = False

    def find(self, prefix: str, rest: str) -> str | None:
        """The model's name for a tensor, if its path leads beyond `prefix`."""
        if (name := self.mapper(prefix + rest)) is None:
            return None
        path = name
        for _ in range(rest.count(".") + 1):
            if path in self.paths:
                return name
            path = path.rpartition(".")[0]
        return name if self.is_absent(name) else None

    def is_absent(self, name: str) -> bool:
        return f"{name}.".startswith(self._absent_prefixes)

    @cached_property
    def _absent_prefixes(self) -> tuple[str, ...]:
        return tuple(f"{path}." for path in self.absent)


@dataclass(frozen=True)
class Renaming:
    # New prefixes for old. None leaves the tensors out.
    prefixes: Mapping[str, str | None] = field(default_factory=dict)
    wrappers: Collection[str] = ()

    def __call__(self, name: str) -> str | None:
        name = unwrapped(name) if self.wrappers else name
        prefix, rest = _split(name)
        new = self.prefixes.get(prefix, prefix)
        return None if new is None else new + rest

    def __bool__(self) -> bool:
        return bool(self.prefixes or self.wrappers)

    @property
    def repairs(self) -> list[Repair]:
        details = [f"took {each} out of the names" for each in sorted(self.wrappers)]
        moves = [
            f"read {old}* as {new}*" if new else f"left out {old}*, which has no place"
            for old, new in self.prefixes.items()
        ]
        if len(moves) > _SHOWN:
            moves[_SHOWN:] = [f"moved {len(moves) - _SHOWN} more parts"]
        return [Repair(Kind.WEIGHTS, "weights", detail) for detail in details + moves]


def find_renaming(
    names: Collection[str], places: Places, tied_embedding: str | None = None
) -> Renaming:
    """Move each part that has no place to the one place that it fits.

    The caller still has to hold the result to the model's parameters.
    `tied_embedding` is the parameter that is also the head, if there is one.
    """
    wrappers = {found for name in names for found in _WRAPPERS.findall(name)}
    parts: dict[str, list[str]] = {}
    for name in names:
        prefix, rest = _split(unwrapped(name) if wrappers else name)
        parts.setdefault(prefix, []).append(rest)
    prefixes: dict[str, str | None] = {}
    for prefix, rests in parts.items():
        is_skipped = places.mapper(prefix + rests[0]) is None
        if is_skipped or any(places.find(prefix, rest) for rest in rests):
            continue
        if moved := _move(prefix, rests, places):
            prefixes[prefix] = moved
        elif _part(prefix) in _VALUE_HEADS + _TOWERS * places.is_text_only:
            prefixes[prefix] = None
    if tied_embedding:
        prefixes |= _head_as_embedding(parts, places, tied_embedding)
    renaming = Renaming(prefixes, wrappers)
    kept = [new for new in map(renaming, names) if new is not None]
    return renaming if len(set(kept)) == len(kept) else Renaming()


def _move(prefix: str, rests: list[str], places: Places) -> str | None:
    fits = {}
    for candidate in _renestings(_part(prefix)):
        if found := next(filter(None, (places.find(candidate, r) for r in rests)), ""):
            fits[candidate] = found
    # Anything fits under a part that is absent, so that settles nothing.
    real = {k: v for k, v in fits.items() if not places.is_absent(v)}
    if len(set(real.values())) > 1:
        return None
    return next(iter(real or fits), None)


def _renestings(part: str) -> Iterator[str]:
    for nesting in _NESTINGS:
        yield nesting + part
        if part in _TOWERS:
            yield f"{nesting}{part}vision_model."


def _head_as_embedding(
    parts: Mapping[str, list[str]], places: Places, embedding: str
) -> dict[str, str | None]:
    wanted = without_nesting(embedding)
    stored = (_part(prefix) + rest for prefix, rests in parts.items() for rest in rests)
    heads = [prefix for prefix in parts if _part(prefix) == "lm_head."]
    if len(heads) != 1 or parts[heads[0]] != ["weight"] or wanted in stored:
        return {}
    names = [embedding, *(nesting + wanted for nesting in _NESTINGS)]
    name = next((each for each in names if places.mapper(each) == embedding), None)
    return {heads[0]: name.removesuffix("weight")} if name else {}
