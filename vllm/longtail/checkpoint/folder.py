"""Read-only access to the files of one checkpoint."""

import json
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from . import text
from .report import CheckpointError, Kind, Report

MODEL_CONFIG = "config.json"
CONFIG = "tokenizer_config.json"
PIPELINE = "tokenizer.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
TEMPLATE = "chat_template.jinja"
TEMPLATE_JSON = "chat_template.json"
NAMED_TEMPLATES = "additional_chat_templates"
PROCESSOR_CONFIG = "processor_config.json"
PREPROCESSOR_CONFIG = "preprocessor_config.json"
GENERATION_CONFIG = "generation_config.json"
SENTENCE_CONFIG = "sentence_bert_config.json"
VOCAB_JSON = "vocab.json"
MERGES = "merges.txt"
VOCAB_TXT = "vocab.txt"
TEKKEN = "tekken.json"
ADAPTER_CONFIG = "adapter_config.json"
# Settings that are not the tokenizer's.
ENGINE_FILES = (
    *(MODEL_CONFIG, GENERATION_CONFIG, PREPROCESSOR_CONFIG, PROCESSOR_CONFIG),
    *("video_preprocessor_config.json", ADAPTER_CONFIG),
)

# The largest published tokenizer files are about 35 MiB.
MAX_FILE_BYTES = 256 * 2**20

Json = dict[str, Any]

_SETTINGS_FILES = (
    *ENGINE_FILES,
    *(CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, TEMPLATE_JSON),
    *(SENTENCE_CONFIG, "normalizer.json"),
)
_VOCABULARY_TEXT_FILES = (PIPELINE, VOCAB_JSON, MERGES, VOCAB_TXT, TEKKEN)


class Folder:
    """Reads a file however it was saved, and notes how to save it properly."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.report = Report()
        # Plain UTF-8 and strict JSON for the files that are not.
        self.resaved: dict[str, bytes] = {}
        self._read: set[str] = set()
        self._parsed: dict[str, Any] = {}

    @cached_property
    def names(self) -> frozenset[str]:
        with self.reading(""):
            return frozenset(entry.name for entry in self.path.iterdir())

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def error(self, name: str, cause: str) -> CheckpointError:
        return CheckpointError(self.path / name, cause)

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Blame the file `name` for what cannot be read inside the block."""
        try:
            yield
        except text.UnreadableError as error:
            raise self.error(name, str(error)) from None
        except OSError as error:
            cause = f"cannot be read: {error.strerror}."
            if isinstance(error, FileNotFoundError):
                cause = "is a link to a missing file. Copy the folder with `cp -rL`."
            raise self.error(name, cause) from None

    def read_bytes(self, name: str) -> bytes:
        with self.reading(name):
            status = (self.path / name).stat()
            if not stat.S_ISREG(status.st_mode):
                raise self.error(name, "is not a regular file.")
            if status.st_size > MAX_FILE_BYTES:
                raise self.error(
                    name,
                    f"has {status.st_size >> 20} MiB; the limit for such a "
                    f"file is {MAX_FILE_BYTES >> 20} MiB. Check that it is the "
                    "right file.",
                )
            return (self.path / name).read_bytes()

    def read_text(self, name: str) -> str:
        """The file's text, with the line ends that Python's `open` gives."""
        self._read.add(name)
        data = self.read_bytes(name)
        with self.reading(name):
            try:
                content, change = text.decode(data)
            except text.NotUnicodeError as error:
                if name not in _SETTINGS_FILES or not (
                    confirmed := text.confirmed_reading(error.readings, self._tokens())
                ):
                    raise
                content, change = confirmed, "read it in a Windows code page"
        if "\r" in content:
            content = re.sub(r"\r+\n|\r", "\n", content)
        if change:
            self.resave(name, content, change)
        return content

    def read_json(self, name: str) -> Any:
        if name not in self._parsed:
            with self.reading(name):
                value, change = text.parse_json(self.read_text(name))
            if change:
                self.resave(name, json.dumps(value), change)
            self._parsed[name] = value
        return self._parsed[name]

    def table(self, name: str) -> Json:
        """The JSON object in a file; empty if there is no such file."""
        value = self.read_json(name) if name in self else {}
        if not isinstance(value, dict):
            raise self.error(name, f"is not a JSON object. {text.DOWNLOAD_AGAIN}")
        return value

    def spare_table(self, name: str) -> Json:
        """As `table`, for a file that the tokenizer can do without."""
        try:
            return self.table(name)
        except CheckpointError as error:
            self.report.warn(name, f"ignored, as it {error.cause}")
            return {}

    def named_templates(self) -> list[str]:
        paths = (self.path / NAMED_TEMPLATES).glob("*.jinja")
        return sorted(f"{NAMED_TEMPLATES}/{path.name}" for path in paths)

    def resave(self, name: str, content: str, change: str) -> None:
        self.resaved[name] = content.encode()
        self.report.repair(Kind.ENCODING, name, change)

    def replace(self, name: str, table: Json) -> None:
        self._parsed[name] = table
        self.resaved[name] = json.dumps(table, indent=2).encode()

    def resave_all(self) -> None:
        """Also cover the files that only transformers or a model's code reads."""
        for name in self.names.intersection(_SETTINGS_FILES):
            with suppress(CheckpointError):
                self.read_json(name)
        for name in self.names.intersection((*_VOCABULARY_TEXT_FILES, TEMPLATE)):
            with suppress(CheckpointError):
                if name not in self._read and name not in self.resaved:
                    self.read_text(name)

    def _tokens(self) -> list[str]:
        added = self.table(PIPELINE).get("added_tokens")
        entries = added if isinstance(added, list) else []
        return [str(t.get("content")) for t in entries if isinstance(t, dict)]


def read_json(path: Path) -> Any:
    """Parse a checkpoint's JSON file, however an editor saved it."""
    return Folder(path.parent).read_json(path.name)
