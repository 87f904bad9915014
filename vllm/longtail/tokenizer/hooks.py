"""What upstream's loading code calls."""

import functools
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from vllm.logger import init_logger
from vllm.longtail.checkpoint.configs import repair_configs
from vllm.longtail.checkpoint.folder import CONFIG, ENGINE_FILES, Folder, Json
from vllm.longtail.checkpoint.locate import locate
from vllm.longtail.checkpoint.report import CheckpointError, Kind, Report
from vllm.longtail.common.printable import printable

from .loaders import load_from
from .processors import load_processor, with_publishers_size

logger = init_logger(__name__)
_logged: set[Path] = set()
# By the name that it was loaded under: each tokenizer's folder, and what it needed.
verified: dict[str, tuple[Path, Report]] = {}


def repairing(from_pretrained: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a tokenizer's `from_pretrained`, to verify the result and repair it.

    The wrapper also takes `embedding_rows`, for a tokenizer that is to serve
    another model than that of its own folder.
    """

    def load(
        name: str | Path, *args: Any, embedding_rows: int | None = None, **options: Any
    ) -> Any:
        if (path := locate(name, options)) is None:
            tokenizer = from_pretrained(name, *args, **options)
            logger.warning_once("The tokenizer of %s was not verified.", str(name))
            return tokenizer
        folder = Folder(path)
        tokenizer = load_from(
            folder, from_pretrained, name, args, options, embedding_rows
        )
        verified[str(name)] = path, folder.report
        _log(folder)
        return tokenizer

    return load


def embedding_rows_of(model_config: object) -> int | None:
    """None for a config that only names a tokenizer, whose own folder then tells."""
    get_vocab_size = getattr(model_config, "get_vocab_size", None)
    return get_vocab_size() if get_vocab_size else None


def with_repaired_tokenizer(get_processor: Callable[..., Any]) -> Callable[..., Any]:
    """Extend `get_processor` to the tokenizer that a processor loads for itself."""

    @functools.wraps(get_processor)
    def get_repaired(processor_name: str, *args: Any, **options: Any) -> Any:
        if (path := locate(processor_name, options)) is None:
            return get_processor(processor_name, *args, **options)
        folder = Folder(path)
        repair_configs(folder)
        processor = load_processor(folder, get_processor, processor_name, args, options)
        # The engine loads its own tokenizer first, and that says what is repaired.
        if options.get("tokenizer") is None and path not in _logged:
            _log(folder)
        return with_publishers_size(processor)

    return get_repaired


def read_tokenizer_config(name: str | Path, revision: str | None) -> Json | None:
    """tokenizer_config.json however it was saved; None if it cannot be read."""
    path = locate(name, {"revision": revision})
    with suppress(CheckpointError):
        return Folder(path).table(CONFIG) if path else None
    return None


def _log(folder: Folder) -> None:
    repairs = "; ".join(
        str(repair)
        for repair in folder.report.repairs
        # The engine tells of these as it reads them.
        if not (repair.kind is Kind.ENCODING and repair.file in ENGINE_FILES)
    )
    notes = "; ".join(note.removesuffix(".") for note in folder.report.warnings)
    if repairs:
        line = f"Repaired the tokenizer of {folder.path}: {repairs}."
    else:
        line = f"Loaded the tokenizer of {folder.path}."
    if repairs or notes:
        _logged.add(folder.path)
        logger.warning_once(
            "%s", printable(f"{line} Note: {notes}." if notes else line)
        )
