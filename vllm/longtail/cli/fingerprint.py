"""Tell whether a model's files or the flags have changed, without reading weights."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from vllm import envs
from vllm.longtail.checkpoint.folder import (
    ADAPTER_CONFIG,
    CONFIG,
    MODEL_CONFIG,
    PIPELINE,
    Folder,
)
from vllm.longtail.checkpoint.report import CheckpointError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_HUB_SECONDS = 10
_MARKS_OF_A_MODEL = (MODEL_CONFIG, ADAPTER_CONFIG, CONFIG, PIPELINE)
# Hidden files, other models, and what training and evaluating leave in a folder.
_NOT_READ = re.compile(
    r"\..*|checkpoint.*/|(__pycache__|runs|wandb)/|.*\.(log|out|jsonl|csv)"
)
# Upstream's variables that tell where it runs, and do not change what it computes.
_NO_BEARING = re.compile("HOST|PORT|LOG|ROOT|PATH|DIR|KEY|USAGE|TIMEOUT|MULTIPROC")


def digest(*facts: object) -> str:
    text = json.dumps(facts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def source_of(model: str) -> str:
    """One name for a model, however its path was typed."""
    return os.path.realpath(model) if os.path.lexists(model) else model


def engine_variables() -> dict[str, str]:
    """Some act as flags do, such as VLLM_MLA_DISABLE."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith("VLLM_")
        and name in envs.environment_variables
        and not _NO_BEARING.search(name)
    }


def grouped(flags: Sequence[str]) -> list[list[str]]:
    """Each flag with its values, the same for any spelling and order of them."""
    groups: list[list[str]] = []
    for word in flags:
        if re.match("--?[a-zA-Z]", word):
            name, *value = word.split("=", 1)
            groups.append([name.replace("_", "-"), *value])
        elif groups:
            groups[-1].append(word)
        else:
            groups.append([word])
    return sorted(groups, key=lambda group: group[0])


class Files:
    """Names, sizes and times of files, leaving out the file `ignored`."""

    def __init__(self, ignored: Path) -> None:
        self._ignored = os.path.realpath(ignored)
        self._hub_answers = True

    def of_model(self, model: str, revision: str | None) -> object:
        if not os.path.lexists(model):
            return self._of_repository(model, revision)
        facts = [self._of_path(Path(model))]
        with suppress(CheckpointError, OSError):
            if ADAPTER_CONFIG in (folder := Folder(Path(model))):
                config = folder.table(ADAPTER_CONFIG)
                base = str(config.get("base_model_name_or_path") or "")
                facts.append(
                    self._of_path(Path(base))
                    if os.path.lexists(base)
                    else self._of_repository(base, config.get("revision"))
                )
        return facts

    def named_in(self, flags: Sequence[Sequence[str]]) -> object:
        """Of folders, only models count: one for downloads changes all the time."""
        values = [value for _, *values in flags for value in values]
        # As in --lora-modules NAME=FOLDER.
        paths = dict.fromkeys(p for v in values for p in (v, v.partition("=")[2]) if p)
        return [
            self._of_path(Path(path))
            for path in paths
            if os.path.isfile(path)  # noqa: PTH113 - a template is too long for Path's
            or any(os.path.lexists(f"{path}/{name}") for name in _MARKS_OF_A_MODEL)
        ]

    def _of_path(self, path: Path) -> object:
        return [*self._walk(path, "", set())]

    def _walk(self, path: Path, name: str, seen: set[str]) -> Iterator[object]:
        if (real := os.path.realpath(path)) in seen or real == self._ignored:
            return
        try:
            if not path.is_dir():
                status = path.stat()
                is_readable = os.access(path, os.R_OK)
                yield name, status.st_size, status.st_mtime_ns, is_readable
                return
            seen.add(real)
            entries = sorted(os.scandir(path), key=lambda entry: entry.name)
        except OSError as error:
            yield name, error.errno
            return
        for entry in entries:
            if not _NOT_READ.fullmatch(entry.name + "/" * _is_folder(entry)):
                yield from self._walk(Path(entry), f"{name}/{entry.name}", seen)

    def _of_repository(self, name: str, revision: str | None) -> object:
        if not _HUB_NAME.fullmatch(name):
            return None
        ask = _modelscope_hashes if envs.VLLM_USE_MODELSCOPE else _commit
        if self._hub_answers:
            try:
                return ask(name, revision)
            except Exception as error:  # each client has errors of its own
                # Hundreds of names must not each wait for a hub that is out of reach.
                self._hub_answers = not re.search("Connect|Timeout", repr(type(error)))
        return None if envs.VLLM_USE_MODELSCOPE else _cached_commit(name, revision)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False


def _commit(name: str, revision: str | None) -> str | None:
    from huggingface_hub import model_info

    return model_info(name, revision=revision, timeout=_HUB_SECONDS).sha


def _cached_commit(name: str, revision: str | None) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):
        path = try_to_load_from_cache(name, MODEL_CONFIG, revision=revision)
        if isinstance(path, str):
            return Path(path).parent.name
    return None


def _modelscope_hashes(name: str, revision: str | None) -> object:
    from modelscope.hub.api import HubApi

    files = HubApi().get_model_files(name, revision, recursive=True)
    return sorted((file["Path"], file.get("Sha256")) for file in files)
