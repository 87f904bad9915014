"""A tiktoken rank file: one base64 token and its rank on each line."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath

from vllm.longtail.checkpoint.folder import CONFIG, PIPELINE, Folder, Json
from vllm.longtail.checkpoint.report import Kind, quote, quote_some, summarize
from vllm.longtail.checkpoint.text import DOWNLOAD_AGAIN

from ..tokens import Token, read_tokens
from .source import Library, Source, assemble, byte_level, isolate, merges_for


@dataclass(frozen=True)
class _Encoding:
    pattern: str
    # The size of the published rank file, and the special tokens that go with it.
    ranks: int
    special: Mapping[str, int] = field(default_factory=dict)


_END = "<|endoftext|>"
_GPT2 = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CL100K = (
    rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+$|\s*[\r\n]|\s+(?!\S)|\s"
)
_O200K = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# tiktoken gives out a pattern only with a vocabulary that it downloads.
ENCODINGS = {
    "gpt2": _Encoding(_GPT2, 50256, {_END: 50256}),
    "r50k_base": _Encoding(_GPT2, 50256, {_END: 50256}),
    "p50k_base": _Encoding(_GPT2, 50280, {_END: 50256}),
    "p50k_edit": _Encoding(_GPT2, 50280, {_END: 50256}),
    "cl100k_base": _Encoding(_CL100K, 100256, {_END: 100257}),
    "o200k_base": _Encoding(_O200K, 199998, {_END: 199999}),
    "o200k_harmony": _Encoding(_O200K, 199998, {_END: 199999}),
}
_PATTERN_KEYS = ("pat_str", "pattern", "split_pattern", "pretokenize_regex")
_NAME_KEYS = ("encoding_name", "encoding", "tiktoken_encoding")

_MAX_IDS_BEFORE_ADDED_TOKENS = 64

_FIRST_LINE = re.compile(rb"\s*[A-Za-z0-9+/]+=*[ \t]+\d+\s")
# How a byte-level vocabulary spells the bytes that do not print.
_HIDDEN_BYTES = [b for b in range(256) if b == 32 or not chr(b).isprintable()]
_SPELLING = {byte: 256 + offset for offset, byte in enumerate(_HIDDEN_BYTES)}


def is_rank_file(folder: Folder, name: str) -> bool:
    if "tiktoken" in name:
        return True
    start = folder.read_bytes(name)[:200].lstrip(b"\xef\xbb\xbf\xff\xfe")
    return bool(_FIRST_LINE.match(start.replace(b"\0", b"")))


def read(folder: Folder, name: str, settings: Json) -> Source:
    import tiktoken

    ranks = _read_ranks(folder, name)
    _require_whole(folder, name, settings, max(ranks.values()))
    encoding = _find_encoding(folder, name, settings)
    try:
        library = tiktoken.Encoding(
            name, pat_str=encoding.pattern, mergeable_ranks=ranks, special_tokens={}
        )
    except ValueError as error:
        cause = f"its split pattern is not valid ({summarize(error)}). Correct it."
        raise folder.error(CONFIG, cause) from None
    vocab = {t.decode("latin-1").translate(_SPELLING): i for t, i in ranks.items()}

    def build(base: Mapping[str, int]) -> Json:
        model = {"type": "BPE", "ignore_merges": True, "vocab": dict(base)}
        return assemble(
            model | {"merges": merges_for(vocab)},
            pre_tokenizers=[
                isolate(_for_oniguruma(encoding.pattern)),
                byte_level(use_regex=False),
            ],
            decoders=[byte_level(use_regex=False)],
        )

    folder.report.repair(Kind.PIPELINE, name, "split text as its encoding defines")
    renumbered = "added_tokens_decoder" in settings or len(ranks) != encoding.ranks
    special = {} if renumbered else encoding.special
    return Source(
        name,
        None,
        vocab,
        build,
        Library("tiktoken", library.encode_ordinary, library.decode),
        added=[Token(t, name, {"special": True}, i) for t, i in special.items()],
    )


def _read_ranks(folder: Folder, name: str) -> dict[bytes, int]:
    ranks: dict[bytes, int] = {}
    taken: set[int] = set()
    for number, line in enumerate(folder.read_text(name).split("\n"), 1):
        if not line.strip():
            continue
        try:
            encoded, digits = line.split()
            token, rank = base64.b64decode(encoded, validate=True), int(digits)
        except ValueError:
            rank = -1
        if not 0 <= rank < 2**31 or token in ranks or rank in taken:
            raise folder.error(
                name,
                f"line {number}, {quote(line)}, is not a new token with a rank of "
                f"its own. {DOWNLOAD_AGAIN}",
            )
        ranks[token] = rank
        taken.add(rank)
    if any(bytes([byte]) not in ranks for byte in range(256)):
        raise folder.error(name, f"does not cover every byte. {DOWNLOAD_AGAIN}")
    return ranks


def _require_whole(folder: Folder, name: str, settings: Json, last_rank: int) -> None:
    """A cut at the end of a line shows only in the room before the added tokens."""
    key = "added_tokens_decoder"
    ids = [
        token.id or 0 for token in read_tokens(folder, CONFIG, key, settings.get(key))
    ]
    if ids and min(ids) > last_rank + _MAX_IDS_BEFORE_ADDED_TOKENS:
        raise folder.error(
            name,
            f"is cut short: it ends at rank {last_rank}, and the added tokens start "
            f"at {min(ids)}. {DOWNLOAD_AGAIN}",
        )


def _find_encoding(folder: Folder, name: str, settings: Json) -> _Encoding:
    from tiktoken.model import MODEL_TO_ENCODING

    for key in _PATTERN_KEYS:
        if isinstance(pattern := settings.get(key), str) and pattern:
            return _Encoding(pattern, ranks=0)
    names = {str(settings[key]) for key in _NAME_KEYS if settings.get(key)}
    names = names or {
        MODEL_TO_ENCODING.get(str(settings.get("model_name")), ""),
        PurePath(name).stem,
    }
    known = sorted(names & ENCODINGS.keys())
    if len({ENCODINGS[known_name].pattern for known_name in known}) == 1:
        return ENCODINGS[known[0]]
    found = f"{quote_some(known)} disagree" if known else "no file gives one"
    raise folder.error(
        name,
        f"is a tiktoken rank file, which needs a split pattern, and {found}. Put "
        f"pat_str, or an encoding_name such as cl100k_base, in {CONFIG}, or add "
        f"the model's {PIPELINE}.",
    )


def _for_oniguruma(pattern: str) -> str:
    """Respell what the regex engines of tiktoken and `tokenizers` read differently."""

    def respell(match: re.Match[str]) -> str:
        # In Oniguruma `{1,3}+` repeats the group, and `$` ends every line.
        anchors = {"$": r"\z", "^": r"\A"}
        return match["count"] or anchors.get(match[0], match[0])

    parts = r"\\.|\[(?:\\.|[^\]\\])*\]|(?P<count>\{\d+(?:,\d*)?\})\+|[$^]"
    return re.sub(parts, respell, pattern)
