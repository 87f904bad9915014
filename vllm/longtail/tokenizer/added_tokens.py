"""One table of added tokens, from all the files that number them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from vllm.longtail.checkpoint.folder import ADDED_TOKENS, CONFIG, Folder, Json
from vllm.longtail.checkpoint.model_config import embedding_rows
from vllm.longtail.checkpoint.report import CheckpointError, Kind, quote

from .sources.source import Source
from .special_tokens import SpecialTokens
from .tokens import Token, read_tokens

MAX_UNUSED_IDS = 200_000

# Publishers leave such tokens for fine-tunes to rename.
_SPARE = re.compile(r"(?i)[<\[].*(unused|reserved|place.?holder).*[>\]]")


@dataclass(frozen=True)
class AddedTokens:
    by_id: dict[int, Token]
    # The source's vocabulary, with spare tokens under their new names.
    base: Mapping[str, int]

    @property
    def ids(self) -> dict[str, int]:
        return {token.content: index for index, token in self.by_id.items()}


def read_added_tokens(
    folder: Folder, settings: Json, source: Source, special: SpecialTokens
) -> AddedTokens:
    table = _Table(folder, source)
    decoder = settings.get("added_tokens_decoder")
    declared = read_tokens(folder, CONFIG, "added_tokens_decoder", decoder)
    if decoder is not None and not _has_usual_shape(decoder):
        detail = "read added_tokens_decoder from an unusual shape"
        folder.report.repair(Kind.ADDED_TOKENS, CONFIG, detail)
    table.add_all(source.added)
    table.add_all(declared)
    table.add_all(
        replace(token, flags={"special": True, **token.flags})
        for token in special.all
        if token.id is not None
    )

    superseded = decoder is not None
    older = (folder.spare_table if superseded else folder.table)(ADDED_TOKENS)
    special_texts = {token.content for token in special.all}
    for token in read_tokens(folder, ADDED_TOKENS, "the table", older):
        if token.content in table.ids:
            table.add(token)
        elif not superseded or table.has_room_for(token):
            table.add(replace(token, flags={"special": token.content in special_texts}))
    return AddedTokens(dict(sorted(table.by_id.items())), table.base)


def with_special_tokens(added: AddedTokens, special: SpecialTokens) -> AddedTokens:
    """Also add the special tokens that only the base vocabulary has."""
    by_id = dict(added.by_id)
    for token in special.all:
        if (index := added.base.get(token.content)) is not None:
            flags = {**token.flags, "special": True}
            by_id.setdefault(index, replace(token, id=index, flags=flags))
    return replace(added, by_id=dict(sorted(by_id.items())))


def with_gaps_filled(folder: Folder, added: AddedTokens) -> AddedTokens:
    """Reserve the unused ids, since `tokenizers` closes up gaps between ids."""
    if not added.by_id or not added.base:
        return added
    first, last = max(added.base.values()) + 1, max(added.by_id)
    unused = last + 1 - first - sum(index >= first for index in added.by_id)
    if unused <= 0:
        return added
    token = added.by_id[last]
    if unused > MAX_UNUSED_IDS:
        raise folder.error(
            token.file,
            f"gives {quote(token.content)} the id {last}, which leaves {unused} ids "
            f"unused; the limit is {MAX_UNUSED_IDS}. Correct the id.",
        )
    detail = f"kept the ids of added tokens across a gap of {unused}"
    folder.report.repair(Kind.ADDED_TOKENS, token.file, detail)
    fillers = {
        index: Token(f"<|unused_id_{index}|>", token.file, {"special": True}, index)
        for index in range(first, last)
    }
    return replace(added, by_id=dict(sorted((fillers | added.by_id).items())))


def _has_usual_shape(decoder: object) -> bool:
    return isinstance(decoder, dict) and all(
        isinstance(entry, dict) for entry in decoder.values()
    )


class _Table:
    """Added tokens so far. A later file's flags win; its ids must agree."""

    def __init__(self, folder: Folder, source: Source) -> None:
        self.folder = folder
        self.source = source
        self.base = source.vocab
        self.by_id: dict[int, Token] = {}
        self.ids: dict[str, int] = {}
        self._base_texts: dict[int, str] = {}
        self._renamed: dict[str, int] = {}  # the one copy of the source's vocabulary

    def add_all(self, tokens: Iterable[Token]) -> None:
        for token in tokens:
            self.add(token)

    def add(self, token: Token) -> None:
        if (index := token.id) is None:
            cause = f"gives the added token {quote(token.content)} no id. Add one."
            raise self.folder.error(token.file, cause)
        known = self.ids.get(token.content, self.base.get(token.content, index))
        if known != index:
            raise self._conflict(token, known, f"gives it the id {known}")
        holder = self._holder(index, token.content)
        if holder is not None and holder != token.content:
            if _SPARE.fullmatch(token.content) and not _SPARE.fullmatch(holder):
                self._note_rename(token.file)
                return
            self._rename(holder, index, token)
        earlier = self.by_id.get(index, token)
        self.by_id[index] = replace(token, flags={**earlier.flags, **token.flags})
        self.ids[token.content] = index

    def has_room_for(self, token: Token) -> bool:
        """Whether a token that only an older file has can belong to this model."""
        if token.id is None or token.content in self.base or not self.base:
            return False
        in_embedding = token.id < (embedding_rows(self.folder) or 0)
        return in_embedding and self._holder(token.id, token.content) is None

    def _holder(self, index: int, likely: str) -> str | None:
        if index in self.by_id:
            return self.by_id[index].content
        if self.base.get(likely) == index:
            return likely
        if not self._base_texts:
            self._base_texts = {i: text for text, i in self.base.items()}
        return self._base_texts.get(index)

    def _rename(self, old: str, index: int, token: Token) -> None:
        if not _SPARE.fullmatch(old):
            raise self._conflict(token, index, f"gives that id to {quote(old)}")
        self.ids.pop(old, None)
        if old in self.base:
            renamed = self._renamed = self._renamed or dict(self.base)
            renamed[token.content] = index
            del renamed[old]
            self.base = renamed
        self._note_rename(token.file)

    def _note_rename(self, file: str) -> None:
        detail = "the files name spare tokens differently, so used the new names"
        self.folder.report.repair(Kind.ADDED_TOKENS, file, detail)

    def _conflict(self, token: Token, other_id: int, claim: str) -> CheckpointError:
        other = (
            self.by_id[other_id].file if other_id in self.by_id else self.source.file
        )
        return self.folder.error(
            token.file,
            f"gives {quote(token.content)} the id {token.id}, but {other} {claim}. "
            "Keep the id that the model was trained with, in every file.",
        )
