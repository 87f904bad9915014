"""Text and JSON from the bytes that editors and failed downloads leave."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

DOWNLOAD_AGAIN = "Download the file again."

# What Windows calls "ANSI", by region.
_CODE_PAGES = ("cp1252", "gb18030", "cp932", "cp949", "cp950", "cp1251", "cp1250")
_STRING = r'("(?:[^"\\]|\\.)*+")'
_COMMENT = re.compile(_STRING + r"|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*+[\]}])")
_SHAPES_IDS = re.compile("token(?!izer)|template|pattern|pat_str|regex")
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
    pass


def reject_failed_download(start: str) -> None:
    for pattern, cause in _FAILED_DOWNLOADS.items():
        if re.match(pattern, start):
            raise UnreadableError(cause)


def is_plain_utf8(start: bytes) -> bool:
    """Judge a file by its first four bytes."""
    return json.detect_encoding(start) == "utf-8"


def decode(data: bytes) -> tuple[str, str | None]:
    """Return the text, and how it was saved unless that is plain UTF-8."""
    if data and not data.strip(b"\0"):
        raise UnreadableError(f"holds only zero bytes. {DOWNLOAD_AGAIN}")
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if error.end >= len(data):
            raise UnreadableError(f"is cut short. {DOWNLOAD_AGAIN}") from None
        raise NotUnicodeError(
            f"is not Unicode text (byte {data[error.start]:#x} at offset "
            f"{error.start}), and nothing tells its code page. Save it as UTF-8."
        ) from None
    # Each tool that converts a file may add a mark of its own.
    text = text.lstrip("\ufeff")
    reject_failed_download(text)
    if encoding == "utf-8":
        return text, None
    if encoding == "utf-8-sig":
        return text, "skipped its byte order mark"
    return text, f"read it as {encoding.upper()}"


def parse_json(text: str) -> tuple[Any, str | None]:
    """Return the value, and what had to be overlooked to read it."""
    try:
        try:
            return json.loads(text), None
        except json.JSONDecodeError as error:
            return _parse_edited_json(text, error), "skipped what is not strict JSON"
    except RecursionError:
        raise UnreadableError("is nested too deeply to be a model's file.") from None
    except ValueError as error:
        raise UnreadableError(f"is not valid JSON: {error}") from None


def _parse_edited_json(text: str, error: json.JSONDecodeError) -> Any:
    """Allow comments, trailing commas and end-of-file padding."""
    text = text.rstrip("\0\x1a \t\r\n")
    opened = text.lstrip().startswith("{") and "}" not in text[error.pos :]
    if opened or error.msg.startswith("Unterminated") or error.pos >= len(text):
        raise UnreadableError(f"is cut short at line {error.lineno}. {DOWNLOAD_AGAIN}")
    try:
        return json.loads(_TRAILING_COMMA.sub(r"\1", _COMMENT.sub(r"\1", text)))
    except json.JSONDecodeError:
        raise UnreadableError(
            f"is not valid JSON: {error.msg.removesuffix(' at')} at line "
            f"{error.lineno}, column {error.colno}. Correct it, or download it again."
        ) from None


def decode_code_page(data: bytes, tokens: Collection[str]) -> tuple[str, str] | None:
    """Decode JSON settings that are not Unicode, if that takes no guess.

    A reading counts when all the non-ASCII text in its tokens and templates is
    made of `tokens`. Text elsewhere, such as a path, has no effect on ids.
    """
    known = sorted((t for t in tokens if not t.isascii()), key=len, reverse=True)
    readings: dict[tuple[str, ...], tuple[str, str]] = {}
    for code_page in _CODE_PAGES:
        try:
            text = data.decode(code_page)
            settings, _ = parse_json(text)
        except (UnicodeDecodeError, UnreadableError):
            continue
        if not isinstance(settings, dict):
            continue
        effective = {
            key: value
            for key, value in settings.items()
            if not key.isascii() or _SHAPES_IDS.search(key)
        }
        strings = tuple(_strings(effective))
        rest = "\n".join(strings)
        for token in known:
            rest = rest.replace(token, "")
        if rest.isascii():
            readings.setdefault(strings, (text, f"read it as {code_page}"))
    return next(iter(readings.values())) if len(readings) == 1 else None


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
