"""Find the least change under which a tokenizer loads as its files define."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from vllm.longtail.checkpoint.folder import PIPELINE, Folder, Json
from vllm.longtail.checkpoint.report import (
    CheckpointError,
    Kind,
    Repair,
    is_library_failure,
    summarize,
)
from vllm.longtail.checkpoint.view import Changes, make_view

from .classes import frames_prompts_itself
from .definition import Definition
from .rewrite import rewritten_files
from .tokens import Token
from .verify import backend_of, differences, reference_name

# Loads from the given folder, or with None from where the caller first asked.
Load = Callable[[Path | None], Any]

# Python tokenizers may reopen their files, when unpickled for one.
_folders_in_use: list[tempfile.TemporaryDirectory[str]] = []


@dataclass(frozen=True)
class Repaired:
    tokenizer: Any
    definition: Definition
    # What it was loaded with, beyond the files as they are.
    changes: Changes


def load_changed(folder: Folder, changes: Changes, load: Load) -> Any:
    """Load from a private view of the folder, so that processes share nothing."""
    if not changes:
        return load(None)
    scratch = tempfile.TemporaryDirectory(prefix="vllm-tokenizer-")
    try:
        loaded = load(make_view(folder.path, changes, Path(scratch.name)))
    except BaseException:
        scratch.cleanup()
        raise
    if backend_of(getattr(loaded, "tokenizer", loaded)) or backend_of(loaded):
        scratch.cleanup()
    else:
        _folders_in_use.append(scratch)
    return loaded


def adopt_pipeline(tokenizer: Any, definition: Definition) -> None:
    """Put the files' steps in place of those that the class built for itself."""
    if not definition.source.pipeline or not (backend := backend_of(tokenizer)):
        return
    for stage in ("model", "normalizer", "pre_tokenizer", "decoder"):
        setattr(backend, stage, getattr(definition.backend, stage))
    loaded = backend.get_added_tokens_decoder()
    restored = [
        _as_added_token(token, special=token.special or loaded[i].special)
        for i, token in definition.added.by_id.items()
        if i in loaded
        and loaded[i].content == token.content
        and any(
            getattr(loaded[i], flag) != value for flag, value in token.flags.items()
        )
    ]
    if restored:
        backend.add_tokens(restored)


def _as_added_token(token: Token, *, special: bool) -> AddedToken:
    fields: Json = token.as_json() | {"special": special}
    return AddedToken(**fields)


class UnrepairableError(CheckpointError):
    def __init__(self, path: Path, symptom: str) -> None:
        super().__init__(
            path,
            f"cannot be loaded as it is written: {symptom}. Use the base model's "
            "tokenizer files, or name that model with --tokenizer.",
        )
        self.args = (path, symptom)
        self.symptom = symptom


def load_as_defined(
    definition: Definition, load: Load, *, skip_original: bool = False
) -> Repaired:
    folder, source = definition.folder, definition.source
    report = folder.report
    folder.resave_all()
    if source.pipeline and not source.library:
        definition.backend  # noqa: B018 - a file that the library rejects is refused
    noted = list(report.repairs)
    # Not worth a try: transformers would guess a rank file's pattern, make up ids,
    # trip on a setting only in use, or lose a class whose methods the model needs.
    skip_original |= reference_name(definition) == "tiktoken"
    skip_original |= any(r.kind in (Kind.SETTINGS, Kind.ADDED_TOKENS) for r in noted)
    skip_original |= definition.classes.unknown and frames_prompts_itself(source.cls)

    seen: list[Repair] = []
    if not skip_original:
        changes: Changes = dict(folder.resaved)
        tokenizer, seen, left = _attempt(definition, changes, load)
        if not left:
            kinds = {Kind.ENCODING, *(repair.kind for repair in seen)}
            report.repairs = _merged([r for r in noted if r.kind in kinds], seen)
            return Repaired(tokenizer, definition, changes)

    keeps_class = not source.pipeline or frames_prompts_itself(source.cls)
    for cls in dict.fromkeys([source.cls] if keeps_class else [source.cls, None]):
        changes = rewritten_files(definition, cls)
        tokenizer, found, left = _attempt(definition, changes, load)
        if not left:
            report.repairs = _merged(noted, seen or found)
            return Repaired(tokenizer, definition, changes)
    raise UnrepairableError(folder.path / left[0].file, left[0].detail)


def _attempt(
    definition: Definition, changes: Changes, load: Load
) -> tuple[Any, list[Repair], list[Repair]]:
    """Load once: the tokenizer, how it differed, and how it still does."""
    try:
        tokenizer = load_changed(definition.folder, changes, load)
        found = _differences(tokenizer, definition)
        # Probes cannot try every text, so tokenizer.json's steps always go in.
        if found or definition.source.file == PIPELINE:
            adopt_pipeline(tokenizer, definition)
        return tokenizer, found, found and _differences(tokenizer, definition)
    except BaseException as error:
        if isinstance(error, CheckpointError) or not is_library_failure(error):
            raise
        detail = f"transformers failed with {summarize(error)}"
        failure = [Repair(Kind.SETTINGS, definition.source.file, detail)]
        return None, failure, failure


def _differences(tokenizer: Any, definition: Definition) -> list[Repair]:
    found = differences(tokenizer, definition)
    if not definition.by_own_code:
        return found
    # Code may depart from the files on purpose, so that is only pointed out.
    for difference in found:
        if difference.kind is not Kind.CHAT_TEMPLATE:
            definition.folder.report.warn(difference.file, difference.detail)
    lost = [] if tokenizer.chat_template else found
    return [difference for difference in lost if difference.kind is Kind.CHAT_TEMPLATE]


def _merged(noted: list[Repair], seen: list[Repair]) -> list[Repair]:
    """What reading found, and the symptoms that none of it explains."""
    causes = {repair.kind for repair in noted} - {Kind.ENCODING}
    explained = causes | ({Kind.SETTINGS} if causes else set())
    return noted + [repair for repair in seen if repair.kind not in explained]
