"""What one vocabulary format contributes to a tokenizer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from vllm.longtail.checkpoint.folder import Json

from ..classes import TokenizerClass
from ..tokens import Token


@dataclass(frozen=True)
class Library:
    """The lowest-level library that reads a format."""

    name: str
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]


@dataclass(frozen=True)
class Source:
    file: str
    # The model-specific class to keep, if one suits the file.
    cls: TokenizerClass | None
    # The base vocabulary, without added tokens. Empty if only `cls` knows it.
    vocab: Mapping[str, int] = field(default_factory=dict)
    # Builds the tokenizer.json form, given the base vocabulary after renames.
    # None if only `cls` knows how the file becomes ids.
    pipeline: Callable[[Mapping[str, int]], Json] | None = None
    # The format's own library, where that is not `tokenizers`.
    library: Library | None = None
    added: Sequence[Token] = ()
    post_processor: Json | None = None
    # Roles, and add_bos_token or add_eos_token, for a config that is silent.
    roles: Mapping[str, str] = field(default_factory=dict)
    switches: Mapping[str, bool] = field(default_factory=dict)


def assemble(
    model: Json,
    *,
    normalizers: Sequence[Json] = (),
    pre_tokenizers: Sequence[Json] = (),
    decoders: Sequence[Json] = (),
) -> Json:
    """A tokenizer.json from its steps."""

    def stage(key: str, steps: Sequence[Json]) -> Json | None:
        if len(steps) > 1:
            return {"type": "Sequence", key: list(steps)}
        return steps[0] if steps else None

    return {
        "version": "1.0",
        "normalizer": stage("normalizers", normalizers),
        "pre_tokenizer": stage("pretokenizers", pre_tokenizers),
        "decoder": stage("decoders", decoders),
        "model": model,
    }


def byte_level(*, use_regex: bool) -> Json:
    options = {"add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}
    return {"type": "ByteLevel", **options}


def isolate(pattern: str) -> Json:
    options = {"behavior": "Isolated", "invert": False}
    return {"type": "Split", "pattern": {"Regex": pattern}, **options}


def merges_for(priorities: Mapping[str, float]) -> list[list[str]]:
    """BPE merges for a vocabulary that ranks whole tokens, lowest first.

    Among equals the longer left part wins, as when merging from the left.
    """
    ranked = [
        (priority, -cut, token)
        for token, priority in priorities.items()
        for cut in range(1, len(token))
        if token[:cut] in priorities and token[cut:] in priorities
    ]
    return [[token[:-cut], token[-cut:]] for _, cut, token in sorted(ranked)]


def replace_text(pattern: Json, content: str) -> Json:
    return {"type": "Replace", "pattern": pattern, "content": content}


def space_decoders(*, strip: bool) -> list[Json]:
    """Decode SentencePiece's space marks and byte tokens."""
    steps = [
        replace_text({"String": "▁"}, " "),
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    first_space = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    return [*steps, first_space] if strip else steps


def steps_of(stage: object) -> Iterator[Json]:
    """The steps of a serialized normalizer or pre-tokenizer, however they nest."""
    match stage:
        case {"normalizers": list(steps)} | {"pretokenizers": list(steps)}:
            for step in steps:
                yield from steps_of(step)
        case dict(step):
            yield step
