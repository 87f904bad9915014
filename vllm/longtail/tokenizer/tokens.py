"""Tokens as the JSON files write them, in every shape that is met."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm.longtail.checkpoint.folder import ADDED_TOKENS, Folder, Json
from vllm.longtail.checkpoint.report import quote

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class Token:
    content: str
    file: str
    # Only what the file states.
    flags: Mapping[str, bool] = field(default_factory=dict)
    id: int | None = None
    # The attribute that the token answers to, such as "image_token".
    name: str | None = None

    @property
    def special(self) -> bool:
        return self.flags.get("special", False)

    def as_json(self) -> Json:
        defaults = dict.fromkeys(_FLAGS, False) | {"normalized": not self.special}
        return {"content": self.content, **defaults, **self.flags}


def read_tokens(folder: Folder, file: str, key: str, value: object) -> list[Token]:
    """The tokens under `key`: one, a list, or a table by name, text or id."""
    try:
        tokens = list(_walk(value, file, None, None))
        for token in tokens:
            token.content.encode()
    except (ValueError, RecursionError):
        raise folder.error(
            file,
            f"{key} holds something that is not a token: {quote(value)}. "
            "Correct or remove it.",
        ) from None
    return [token for token in tokens if token.content]


def _walk(value: Any, file: str, name: str | None, id: int | None) -> Iterator[Token]:
    match value:
        case None | False:
            pass
        case str(content):
            yield Token(content, file, {}, id, name)
        case {"content": str(content)} | {"token": str(content), "name": _}:
            yield _from_object(content, value, file, name, id)
        case [str(label), token] if label.isidentifier() and label.endswith("_token"):
            yield from _walk(token, file, label, id)
        case list(items):
            for item in items:
                yield from _walk(item, file, name if len(items) == 1 else None, id)
        case dict(table):
            for key, item in table.items():
                if file == ADDED_TOKENS or type(item) in (int, float):
                    yield Token(key, file, {}, _as_id(item))
                elif key.strip().isdecimal():
                    yield from _walk(item, file, None, int(key))
                else:
                    yield from _walk(
                        item, file, key if key.isidentifier() else None, id
                    )
        case _:
            raise ValueError(value)


def _from_object(
    content: str, fields: Json, file: str, name: str | None, id: int | None
) -> Token:
    flags = {f: fields[f] for f in _FLAGS if isinstance(fields.get(f), bool)}
    label = str(fields.get("name", name or ""))
    id = _as_id(fields.get("id", id))
    return Token(content, file, flags, id, label if label.isidentifier() else None)


def _as_id(value: object) -> int | None:
    if value is None:
        return None
    text = str(value).strip().removesuffix(".0")
    if not text.isdecimal():
        raise ValueError(value)
    return int(text)
