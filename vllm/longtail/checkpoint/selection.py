"""Which of a folder's files are the model's weights, by their names and the index."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import filter as matching
from pathlib import PurePosixPath

from .findings import Finding, WeightsError, describe
from .report import CheckpointError, Kind, Repair
from .store import Store


@dataclass(frozen=True)
class Layout:
    pattern: str
    index: str


MISTRAL = Layout("consolidated*.safetensors", "consolidated.safetensors.index.json")
SAFETENSORS = Layout("*.safetensors", "model.safetensors.index.json")
PICKLES = Layout("*.bin", "pytorch_model.bin.index.json")
# By --load-format. A loader reads the first that is there.
_LAYOUTS = {
    "auto": (MISTRAL, SAFETENSORS, PICKLES),
    "hf": (SAFETENSORS, PICKLES),
    "mistral": (MISTRAL,),
    "npcache": (PICKLES,),
    "pt": (Layout("*.pt", ""),),
    **dict.fromkeys(
        ("safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
        (SAFETENSORS,),
    ),
    "sharded_state": (Layout("*-part-*.safetensors", ""),),
}
_NUMBERED = re.compile(r"(.*-)(\d+)(-of-(\d{1,5})\.\w+)")
_STANDARD = re.compile(
    r"(pytorch_)?model((\.safetensors)?-\d+-of-\d+)?\.(safetensors|bin)"
)
# Upstream's loader leaves these out by itself.
_TRAINER_STATE = re.compile(r".*(training_args|optimizer|scheduler|scaler)\.(bin|pt)")
_NEVER_THE_MODEL = re.compile(
    r"(adapter_model|value_head|(optimizer|scheduler|sampler|rng_state)(_\d+)?)\.\w+"
)
# Other forms of the model: FSDP's own copy, a variant such as fp16, another runtime's.
_OTHER_FORM = re.compile(
    r"pytorch_model_fsdp(_\d+)?\.bin|(consolidated|openvino_|ggml-).*"
    r"|(pytorch_)?model\.(fp16|fp32|bf16|ema|non_ema)\b.*"
)

DAMAGED = Finding(
    "Weight files are truncated or damaged",
    "The download did not finish, or the disk was full. Fetch these files again.",
)


@dataclass(frozen=True)
class Selection:
    layout: Layout
    files: tuple[str, ...]
    # Promised by the index or by the shards' names.
    missing: tuple[str, ...] = ()
    # Each tensor's file, if there is an index to follow.
    index: Mapping[str, str] = field(default_factory=dict)
    # Files that some loader would read, and why they do not count.
    left_out: Mapping[str, str] = field(default_factory=dict)

    @property
    def repairs(self) -> list[Repair]:
        return [
            Repair(Kind.WEIGHTS, file, f"left it out, as {reason}")
            for file, reason in sorted(self.left_out.items())
        ]


def select(store: Store, load_format: str = "auto") -> Selection | None:
    """None if the folder has no weights that this load format reads."""
    left_out: dict[str, str] = {}
    for layout in _LAYOUTS.get(load_format.lower(), ()):
        present = _candidates(store, layout, load_format, left_out)
        index = _read_index(store, layout, present)
        listed = set(index.values())
        if any(map(store.has, listed)):
            files = _following_the_index(layout, listed, present, left_out)
        elif index and present and not _is_begun(listed, present):
            left_out[layout.index] = "the files that it lists are not here"
            files, index = present, {}
        elif present:
            files = present | listed
        else:
            if index:
                left_out[layout.index] = "the files that it lists are not here"
            continue
        promised = {*files, *_siblings(files)}
        found = sorted(filter(store.has, promised))
        for file in found:
            left_out.pop(file, None)
        missing = sorted((files if index else promised).difference(found))
        return Selection(layout, (*found,), (*missing,), index, left_out)
    return None


def _candidates(
    store: Store, layout: Layout, load_format: str, left_out: dict[str, str]
) -> set[str]:
    has_standard = any(map(_STANDARD.fullmatch, store.files))
    is_mistral = layout is MISTRAL and (
        load_format == "mistral" or "params.json" in store.files
    )
    kept = set()
    for file in matching(store.files, layout.pattern):
        if file.startswith(".") or _TRAINER_STATE.fullmatch(file):
            continue
        if _NEVER_THE_MODEL.fullmatch(file):
            left_out[file] = "it is no part of the model"
        elif has_standard and not is_mistral and _OTHER_FORM.fullmatch(file):
            left_out[file] = "it is a second set of weights"
        else:
            kept.add(file)
    return kept


def _read_index(store: Store, layout: Layout, present: set[str]) -> dict[str, str]:
    if layout.index not in store.files:
        return {}
    try:
        index = store.read_json(layout.index)["weight_map"]
        paths = [PurePosixPath(file) for file in set(index.values())]
        if not any(path.is_absolute() or ".." in path.parts for path in paths):
            return index
    except (CheckpointError, LookupError, TypeError, AttributeError):
        pass
    if not present:
        return {}
    finding = DAMAGED.about([layout.index])
    raise WeightsError(describe(f"{store.name} cannot be loaded.", [finding]))


def _following_the_index(
    layout: Layout, listed: set[str], present: set[str], left_out: dict[str, str]
) -> set[str]:
    unlisted = present - listed
    for file in filter(_STANDARD.fullmatch, unlisted):
        left_out[file] = f"{layout.index} does not list it"
    # Upstream reads every pickle, and some models keep a projector in its own.
    return listed | (unlisted - left_out.keys() if layout is PICKLES else set())


def _is_begun(listed: set[str], present: set[str]) -> bool:
    """Whether the index is right, and what is here is a link or a lesser file."""
    return bool(listed & present) or not any(map(_STANDARD.fullmatch, present))


def _siblings(files: Collection[str]) -> Iterator[str]:
    """The other shards that a name such as model-00001-of-00003 promises."""
    series: dict[tuple[str, int, str, int], set[int]] = {}
    for file in files:
        if match := _NUMBERED.fullmatch(file):
            stem, number, rest, count = match.groups()
            key = stem, len(number), rest, int(count)
            series.setdefault(key, set()).add(int(number))
    for (stem, digits, rest, count), numbers in series.items():
        first = 0 if 0 in numbers else 1
        for shard in range(first, first + count):
            yield f"{stem}{shard:0{digits}}{rest}"
