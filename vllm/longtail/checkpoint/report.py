"""What loading a checkpoint has to tell: repairs, warnings or a refusal."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from vllm.longtail.common.printable import printable


class Kind(StrEnum):
    """The kinds of repair. The values are part of the `check --json` format."""

    ENCODING = "encoding"
    SETTINGS = "settings"
    CLASS = "class"
    PIPELINE = "pipeline"
    SPECIAL_TOKENS = "special-tokens"
    ADDED_TOKENS = "added-tokens"
    PROMPT_TOKENS = "prompt-tokens"
    CHAT_TEMPLATE = "chat-template"
    # Not the tokenizer's, so `tokenizer check` never reports these.
    CONFIG = "config"
    WEIGHTS = "weights"


@dataclass(frozen=True)
class Repair:
    kind: Kind
    file: str
    detail: str

    def __str__(self) -> str:
        return f"{self.file}: {self.detail}"


@dataclass
class Report:
    repairs: list[Repair] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # The library that ids and text were compared with, if one defines them.
    reference: str | None = None

    def repair(self, kind: Kind, file: str, detail: str) -> None:
        if (repair := Repair(kind, file, detail)) not in self.repairs:
            self.repairs.append(repair)

    def warn(self, file: str, detail: str) -> None:
        if (warning := f"{file}: {detail}") not in self.warnings:
            self.warnings.append(warning)


class CheckpointError(ValueError):
    """A file does not say what is needed, or says what cannot be."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return printable(f"{self.path}: {self.cause}")


def quote(value: object, limit: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def quote_some(values: Iterable[object]) -> str:
    values = list(values)
    rest = f" and {len(values) - 3} more" if len(values) > 3 else ""
    return ", ".join(map(quote, values[:3])) + rest


def summarize(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def is_library_failure(error: BaseException) -> bool:
    """Whether it is an error or a Rust panic, and not a request to stop."""
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"
