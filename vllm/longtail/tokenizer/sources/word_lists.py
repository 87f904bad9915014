"""vocab.json with merges.txt, and vocab.txt.

These files hold a vocabulary but not how text is split, which a class supplies.
"""

import inspect
import json
import re
from collections.abc import Mapping

from tokenizers import pre_tokenizers
from transformers import BertTokenizer, GPT2Tokenizer, TokenizersBackend

from vllm.longtail.checkpoint.folder import (
    CONFIG,
    MERGES,
    PIPELINE,
    VOCAB_JSON,
    VOCAB_TXT,
    Folder,
    Json,
)
from vllm.longtail.checkpoint.model_config import embedding_rows
from vllm.longtail.checkpoint.report import quote
from vllm.longtail.checkpoint.text import DOWNLOAD_AGAIN

from ..classes import (
    Classes,
    TokenizerClass,
    default_tokens,
    frames_prompts_itself,
    vocabulary_files,
)
from ..prompt_tokens import from_post_processor
from ..special_tokens import SpecialTokens
from .source import Source

_NAME_THE_CLASS = f"Set tokenizer_class in {CONFIG}, or add the model's {PIPELINE}."


def read_bpe(
    folder: Folder, settings: Json, classes: Classes, special: SpecialTokens
) -> Source:
    for name, partner in ((VOCAB_JSON, MERGES), (MERGES, VOCAB_JSON)):
        if name not in folder:
            cause = f"is absent, and {partner} is of no use alone. Download it."
            raise folder.error(name, cause)
    vocab = folder.table(VOCAB_JSON)
    if not is_vocabulary(vocab):
        raise folder.error(VOCAB_JSON, f"does not map tokens to ids. {DOWNLOAD_AGAIN}")
    merges = _read_merges(folder, vocab)
    cls = _class_reading(classes, {VOCAB_JSON, MERGES})
    if cls is None:
        _require_gpt2_splitting(folder, vocab, merges)
    model = {"vocab": vocab, "merges": merges}
    return _source(VOCAB_JSON, cls or GPT2Tokenizer, model, settings, special)


def read_word_pieces(
    folder: Folder, settings: Json, classes: Classes, special: SpecialTokens
) -> Source:
    lines = _read_lines(folder, VOCAB_TXT)
    vocab = {line.rstrip(): index for index, line in enumerate(lines)}
    ends_in_a_line = not folder.read_text(VOCAB_TXT).endswith("\n")
    if ends_in_a_line and len(lines) < (embedding_rows(folder) or 0) * 0.9:
        raise folder.error(VOCAB_TXT, f"is cut short. {DOWNLOAD_AGAIN}")
    cls = _class_reading(classes, {VOCAB_TXT})
    is_bert = "[UNK]" in vocab and settings.get("do_lower_case") is not None
    if cls is None and not is_bert:
        cause = f"does not say how text is split or cased. {_NAME_THE_CLASS}"
        raise folder.error(VOCAB_TXT, cause)
    return _source(VOCAB_TXT, cls or BertTokenizer, {"vocab": vocab}, settings, special)


def is_vocabulary(table: Json) -> bool:
    return set(map(type, table.values())) == {int} and min(table.values()) >= 0


def is_byte_level(vocab: Mapping[str, int]) -> bool:
    # Some vocabularies omit the bytes that UTF-8 text never has.
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if sum(symbol in vocab for symbol in alphabet) < 200:
        return False
    # A multilingual vocabulary has these letters too, but few words that open so.
    return sum(token.startswith("Ġ") for token in vocab) > len(vocab) / 50


def class_pipeline(
    cls: TokenizerClass, settings: Json, tokens: Mapping[str, int]
) -> Json | None:
    """The pipeline that a class builds round a vocabulary of just `tokens`."""
    parameters = inspect.signature(cls.__init__).parameters
    if not issubclass(cls, TokenizersBackend) or "vocab" not in parameters:
        return None
    options: Json = {
        key: value
        for key, value in settings.items()
        if key in parameters and isinstance(value, bool | str) and "_file" not in key
    }
    options |= {"vocab": dict(tokens) or None, "merges": None}
    try:
        return json.loads(cls(**options).backend_tokenizer.to_str())
    except Exception:
        # The class needs more than these files, so it is left to load them itself.
        return None


def _source(
    file: str, cls: TokenizerClass, model: Json, settings: Json, special: SpecialTokens
) -> Source:
    vocab = model["vocab"]
    roles = default_tokens(cls) | {r: t.content for r, t in special.named.items() if t}
    tokens = {text: vocab[text] for text in roles.values() if text in vocab}
    plain = {k: v for k, v in settings.items() if not k.endswith("_token")}
    template = class_pipeline(cls, plain | roles, tokens)
    if (
        template is None
        or frames_prompts_itself(cls)
        or ("merges" in template["model"]) != ("merges" in model)
        # The template has a made-up id for a role that the vocabulary lacks.
        or not _frames_with(template, tokens)
    ):
        return Source(file, cls, vocab)

    def build(base: Mapping[str, int]) -> Json:
        return {**template, "model": template["model"] | model | {"vocab": base}}

    return Source(file, cls, vocab, build, post_processor=template["post_processor"])


def _frames_with(template: Json, tokens: Mapping[str, int]) -> bool:
    framing = from_post_processor(template["post_processor"])
    return {*framing.before, *framing.after} <= set(tokens.values())


def _class_reading(classes: Classes, names: set[str]) -> TokenizerClass | None:
    return next((c for c in classes.candidates if names <= vocabulary_files(c)), None)


def _read_lines(folder: Folder, name: str) -> list[str]:
    """A file's lines, without the blank ones that an editor left at its end."""
    text = folder.read_text(name)
    content = text.rstrip(" \t\n\x1a")
    has_bare_returns = b"\r" in folder.read_bytes(name).replace(b"\r\n", b"")
    if has_bare_returns or text[len(content) :] not in ("", "\n"):
        folder.resave(name, content + "\n", "tidied its line ends")
    return content.split("\n")


def _read_merges(folder: Folder, vocab: Mapping[str, int]) -> list[str]:
    lines = _read_lines(folder, MERGES)
    merges = lines[1:] if lines[0].startswith("#version") else lines
    text = "\n".join(merges)
    # Whole-file operations, since a loop over the lines would double the load time.
    parts = text.replace("\n", " ").split(" ")
    made = set(text.replace(" ", "").split("\n"))
    if len(parts) != 2 * len(merges) or not vocab.keys() >= {*parts, *made}:
        merges = _tidy_merges(folder, lines, vocab)
        made = {merge.replace(" ", "") for merge in merges}

    # A token that two others spell is the work of a merge, bar a few added words.
    orphans = sum(
        any(t[:cut] in vocab and t[cut:] in vocab for cut in range(1, len(t)))
        for t in vocab.keys() - made
    )
    if orphans > max(len(vocab) // 100, 16):
        raise folder.error(
            MERGES,
            f"is cut short: it has no merge for {orphans} tokens of {VOCAB_JSON}. "
            + DOWNLOAD_AGAIN,
        )
    return merges


def _tidy_merges(
    folder: Folder, lines: list[str], vocab: Mapping[str, int]
) -> list[str]:
    merges = []
    for number, line in enumerate(lines, 1):
        parts = re.findall(r"[^ \t]+", line)
        if not parts or line.startswith("#version"):
            continue
        if len(parts) != 2 or not {*parts, "".join(parts)} <= vocab.keys():
            raise folder.error(
                MERGES,
                f"line {number}, {quote(line)}, is not a merge of two tokens in "
                f"{VOCAB_JSON}. Download both files again.",
            )
        merges.append(" ".join(parts))
    content = "\n".join(["#version: 0.2", *merges, ""])
    folder.resave(MERGES, content, "skipped its blank lines and spare spaces")
    return merges


def _require_gpt2_splitting(
    folder: Folder, vocab: Mapping[str, int], merges: list[str]
) -> None:
    """With no class to go by, the format's own pattern must fit the vocabulary.

    Training never merges across a split, so a token that GPT-2's pattern would
    cut in two proves that another pattern was used.
    """
    if not is_byte_level(vocab):
        cause = f"is not byte-level, and nothing says what it is. {_NAME_THE_CLASS}"
        raise folder.error(VOCAB_JSON, cause)
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    for merge in merges:
        text = merge.replace(" ", "").replace("Ġ", " ").replace("Ċ", "\n")
        # Alone, a run of spaces or the start of a contraction splits differently.
        if not text.isascii() or text.isspace() or text.startswith("'"):
            continue
        if len(splitter.pre_tokenize_str(text)) > 1:
            raise folder.error(
                VOCAB_JSON,
                f"was not made with GPT-2's split pattern (it has {quote(text)}), "
                f"and nothing names another. {_NAME_THE_CLASS}",
            )
