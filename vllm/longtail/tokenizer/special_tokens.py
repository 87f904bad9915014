"""Which tokens are special, and which of them play a role such as eos_token."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from vllm.longtail.checkpoint.folder import (
    CONFIG,
    MODEL_CONFIG,
    SPECIAL_TOKENS,
    Folder,
    Json,
)
from vllm.longtail.checkpoint.model_config import token_ids
from vllm.longtail.checkpoint.report import Kind, quote, quote_some

from .tokens import Token, read_tokens

ROLES = tuple(
    f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
)
COLLECTIONS = (
    "additional_special_tokens",
    "extra_special_tokens",
    "model_specific_special_tokens",
)


@dataclass
class SpecialTokens:
    # None where a file says that nothing has the role.
    named: dict[str, Token | None] = field(default_factory=dict)
    unnamed: list[Token] = field(default_factory=list)
    # Roles that a file fills with an empty string, an id or several tokens.
    unsettled: dict[str, tuple[str, object]] = field(default_factory=dict)
    # Roles that no settings file mentions, filled in from elsewhere.
    implied: set[str] = field(default_factory=set)

    @property
    def all(self) -> list[Token]:
        return [token for token in self.named.values() if token] + self.unnamed

    def text_of(self, role: str) -> str | None:
        token = self.named.get(role)
        return token.content if token else None


def is_token_key(key: str, value: object) -> bool:
    """Whether a setting names special tokens; add_bos_token, say, does not."""
    is_token = isinstance(value, str) or (
        isinstance(value, dict) and "content" in value
    )
    return key in ROLES or key in COLLECTIONS or (key.endswith("_token") and is_token)


def read_special_tokens(folder: Folder, settings: Json) -> SpecialTokens:
    # As in transformers, added_tokens_decoder marks the config as the newer file.
    if "added_tokens_decoder" in settings:
        files = {SPECIAL_TOKENS: folder.spare_table(SPECIAL_TOKENS), CONFIG: settings}
    else:
        files = {CONFIG: settings, SPECIAL_TOKENS: folder.table(SPECIAL_TOKENS)}
    special = SpecialTokens()
    for file, table in files.items():
        for key, value in table.items():
            if key in COLLECTIONS:
                _add_collection(special, folder, file, key, value)
            elif is_token_key(key, value):
                _add_role(special, folder, file, key, value)
    return special


def _add_collection(
    special: SpecialTokens, folder: Folder, file: str, key: str, value: object
) -> None:
    for token in read_tokens(folder, file, key, value):
        if token.name:
            special.named[token.name] = token
        else:
            special.unnamed.append(token)
    if not _has_usual_shape(file, key, value):
        detail = f"read {key} from an unusual shape"
        folder.report.repair(Kind.SPECIAL_TOKENS, file, detail)


def _add_role(
    special: SpecialTokens, folder: Folder, file: str, role: str, value: object
) -> None:
    is_id = type(value) is int
    tokens = [] if is_id else read_tokens(folder, file, role, value)
    if len(tokens) == 1 or value is None:
        special.named[role] = tokens[0] if tokens else None
        special.unsettled.pop(role, None)
        if value is not None and not _is_usual_token(file, value):
            detail = f"read {role} from an unusual shape"
            folder.report.repair(Kind.SPECIAL_TOKENS, file, detail)
    elif known := special.named.get(role):
        detail = f"{role} is {quote(value)}, so used {quote(known.content)}"
        folder.report.repair(Kind.SPECIAL_TOKENS, file, detail)
    else:
        special.unsettled[role] = (file, value if is_id else tokens)


def _is_usual_token(file: str, value: object) -> bool:
    if isinstance(value, dict):
        return "content" in value and (file == SPECIAL_TOKENS or "__type" in value)
    return isinstance(value, str)


def _has_usual_shape(file: str, key: str, value: object) -> bool:
    if isinstance(value, dict) and key != "additional_special_tokens":
        return all(_is_usual_token(CONFIG, item) for item in value.values())
    if isinstance(value, list) and key != "model_specific_special_tokens":
        return all(_is_usual_token(file, item) for item in value)
    return value is None


def settle_roles(
    special: SpecialTokens,
    folder: Folder,
    vocab: Mapping[str, int],
    built_in: Mapping[str, str],
) -> None:
    """Give the unsettled roles the token that the other files agree on.

    `built_in` has the roles that the vocabulary file records.
    """
    for role, (file, value) in special.unsettled.items():
        if isinstance(value, list) and value:
            special.unnamed += [replace(token, name=None) for token in value]
            ids = token_ids(folder, role)
            texts = {t.content for t in value if vocab.get(t.content) in ids}
            if len(texts) != 1:
                listed = quote_some(token.content for token in value)
                cause = f"{role} names several tokens: {listed}. Keep one."
                raise folder.error(file, cause)
        elif isinstance(value, int):
            texts = tokens_with_ids(vocab, [value])
        else:
            texts = tokens_with_ids(vocab, token_ids(folder, role)[:1])
            texts |= {built_in[role]} if role in built_in else set()
        if len(texts) > 1:
            raise folder.error(
                file,
                f"{role} is blank, and the vocabulary and {MODEL_CONFIG} disagree "
                f"on it: {quote_some(sorted(texts))}. Fill it in.",
            )
        text = texts.pop() if texts else None
        special.named[role] = Token(text, file) if text else None
        detail = f"{role} does not name one token, so used {quote(text)}"
        folder.report.repair(Kind.SPECIAL_TOKENS, file, detail)
    special.unsettled.clear()


def imply_roles(
    special: SpecialTokens,
    folder: Folder,
    usual: Mapping[str, str],
    marked_special: Mapping[str, int],
) -> None:
    """Fill the roles that go unmentioned, from `usual` and then the model's ids."""
    from_model = {
        role: text
        for role in ("bos_token", "eos_token")
        for text in tokens_with_ids(marked_special, token_ids(folder, role)[:1])
    }
    for role, text in (from_model | dict(usual)).items():
        if role not in special.named:
            special.named[role] = Token(text, CONFIG)
            special.implied.add(role)


def tokens_with_ids(vocab: Mapping[str, int], ids: list[int]) -> set[str]:
    return {text for text, index in vocab.items() if index in ids} if ids else set()
