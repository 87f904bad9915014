"""Text and JSON from the bytes that editors and failed downloads leave."""

import json
import math
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import charset_normalizer
import rapidjson
from charset_normalizer import CharsetMatch

DOWNLOAD_AGAIN = "Download the file again."

_AS_EDITED = rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS
_PARSE_ERROR = re.compile(r"Parse error at offset (\d+): (.*?)\.?")
# The settings whose text reaches a prompt or an answer.
_AFFECTS_ANSWERS = re.compile("token(?!izer)|template|pattern|pat_str|regex|label")
_FAILED_DOWNLOADS = {
    r"\s*\Z": f"is empty. {DOWNLOAD_AGAIN}",
    r"version https://git-lfs": (
        "is a Git LFS pointer, not the file. Run `git lfs pull` in its folder."
    ),
    r"(?i)\s*<(!doctype html|html[ >]|\?xml )": (
        f"is a web page, not the file. {DOWNLOAD_AGAIN}"
    ),
    r"(?i)(entry|repository|revision) not found|invalid username or password"
    r"|access to model \S+ is restricted|404:? not found"
    r'|\s*\{\s*"error"\s*:\s*"[^"]*"\s*\}\s*\Z': (
        f"is a server's error message, not the file. {DOWNLOAD_AGAIN}"
    ),
    r"(\.\./)+(blobs|\.git/annex)/\S+\s*\Z": (
        "is a link that was copied as text. Copy the file that it names."
    ),
}


class UnreadableError(Exception):
    """The message continues a sentence that starts with the file's name."""


class NotUnicodeError(UnreadableError):
    def __init__(self, line: int, readings: Sequence[CharsetMatch]) -> None:
        super().__init__(
            f"is not Unicode text at line {line}, and nothing tells its code page. "
            "Save it as UTF-8."
        )
        self.readings = readings


def reject_failed_download(start: str) -> None:
    for pattern, cause in _FAILED_DOWNLOADS.items():
        if re.match(pattern, start):
            raise UnreadableError(cause)


def decode(data: bytes) -> tuple[str, str | None]:
    """Return the text, and how it was saved unless that is plain UTF-8."""
    if data and not data.strip(b"\0"):
        raise UnreadableError(f"holds only zero bytes. {DOWNLOAD_AGAIN}")
    # A vocabulary looks like noise to the library's statistics, and a template may
    # name a charset. So it samples only the first bytes, and drops no valid reading.
    readings = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=8, threshold=math.inf, preemptive_behaviour=False
    )
    if (reading := next(filter(_is_certain, readings), None)) is None:
        raise _not_unicode(data, list(readings))
    # Each tool that converts a file may add a mark of its own.
    text = str(reading).lstrip("\ufeff")
    reject_failed_download(text)
    if not _is_utf8(reading):
        return text, f"read it as {reading.encoding.upper().replace('_', '-')}"
    return text, "skipped its byte order mark" if reading.bom else None


def _is_utf8(reading: CharsetMatch) -> bool:
    return reading.encoding in ("ascii", "utf_8")


def _is_certain(reading: CharsetMatch) -> bool:
    """Most bytes are valid in most code pages, and as Chinese in UTF-16."""
    if reading.bom or _is_utf8(reading):
        return True
    return reading.encoding.startswith("utf_") and str(reading)[:1].isascii()


def _not_unicode(data: bytes, readings: Sequence[CharsetMatch]) -> UnreadableError:
    before, _, after = data.decode(errors="replace").partition("\ufffd")
    if not after:
        return UnreadableError(f"is cut short. {DOWNLOAD_AGAIN}")
    return NotUnicodeError(before.count("\n") + 1, readings)


def parse_json(text: str) -> tuple[Any, str | None]:
    """Return the value, and what had to be overlooked to read it."""
    try:
        try:
            return json.loads(text), None
        except json.JSONDecodeError:  # as it would be in transformers and upstream
            return _parse_edited_json(text), "skipped what is not strict JSON"
    except RecursionError:
        raise UnreadableError("is nested too deeply to be a model's file.") from None
    except ValueError as error:
        raise UnreadableError(f"is not valid JSON: {error}") from None


def _parse_edited_json(text: str) -> Any:
    """Allow comments, trailing commas and end-of-file padding."""
    data = text.rstrip("\0\x1a \t\r\n").encode()
    try:
        return rapidjson.loads(data, parse_mode=_AS_EDITED)
    except rapidjson.JSONDecodeError as error:
        if not (parsed := _PARSE_ERROR.fullmatch(str(error))):
            raise
    offset, cause = int(parsed[1]), parsed[2]
    lines = data[:offset].decode(errors="replace").split("\n")
    is_unclosed = data.lstrip().startswith(b"{") and b"}" not in data[offset:]
    if offset >= len(data) or is_unclosed:
        raise UnreadableError(f"is cut short at line {len(lines)}. {DOWNLOAD_AGAIN}")
    raise UnreadableError(
        f"is not valid JSON: {cause} at line {len(lines)}, column "
        f"{len(lines[-1]) + 1}. Correct it, or download it again."
    )


def confirmed_reading(
    readings: Sequence[CharsetMatch], tokens: Collection[str]
) -> str | None:
    """The text of JSON settings in a code page, if that takes no guess.

    A reading counts when all the non-ASCII text in its tokens, templates and labels
    is made of `tokens`. Text elsewhere, such as a path, has no effect on answers.
    """
    known = sorted((t for t in tokens if not t.isascii()), key=len, reverse=True)
    confirmed: dict[tuple[str, ...], str] = {}
    for text in map(str, readings):
        try:
            settings, _ = parse_json(text)
        except UnreadableError:
            continue
        if not isinstance(settings, dict):
            continue
        effective = {
            key: value
            for key, value in settings.items()
            if not key.isascii() or _AFFECTS_ANSWERS.search(key)
        }
        strings = tuple(_strings(effective))
        rest = "\n".join(strings)
        for token in known:
            rest = rest.replace(token, "")
        if rest.isascii():
            confirmed.setdefault(strings, text)
    return next(iter(confirmed.values())) if len(confirmed) == 1 else None


def _strings(value: object) -> Iterator[str]:
    pending = [value]
    while pending:
        match pending.pop():
            case str(text):
                yield text
            case list(items):
                pending += items
            case dict(table):
                pending += [*table, *table.values()]
