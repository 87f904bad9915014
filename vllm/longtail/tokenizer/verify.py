"""Compare a loaded tokenizer with what its files define."""

import json
from collections.abc import Iterator
from typing import Any

from tokenizers import Tokenizer

from vllm.longtail.checkpoint.folder import CONFIG, PIPELINE, SENTENCE_CONFIG, Json
from vllm.longtail.checkpoint.report import Kind, Repair, quote

from .chat_template import templates_by_name
from .classes import class_name
from .definition import Definition
from .sources.source import Library, steps_of

# Each line is there for a way in which pipelines differ.
PROBES = (
    "The quick brown fox doesn't stop; they've said so. DON'T SHOUT, O'Neil!",
    " a space first",
    "  two spaces first, and some last   ",
    "\n\nblank lines\r\n\tand\ttabs \n \n",
    "if (x->y[0] != 'z') {\n        return fooBar_baz(**kw);\n    }\n",
    "a  42\n\n5 88 999 1000 1234567890 cost $3.50 on 2031-02-28 (v1.2)",
    "see https://example.org/a/b?c=d&e=f or mail@example.org ... why ?! it 's so .",
    "naïve nai\u0308ve Straße İstanbul \ufb03 \u00bd \uff36\uff11 x\u00b2",
    "机器学习很有趣。カタカナとひらがな、한글 문장",
    "Привет, мир! مرحبا بالعالم हिन्दी भाषा ภาษาไทย",
    "\U0001f642 \U0001f468\u200d\U0001f52c\u00a0\U00020bb7 \u2014 \u201cend\u201d",
    "A prompt is never cut to the length that training used. " * 12,
)


_MODEL_OPTIONS = ("ignore_merges", "byte_fallback")


def reference_name(definition: Definition) -> str | None:
    source = definition.source
    return source.library.name if source.library else source.pipeline and "tokenizers"


def backend_of(tokenizer: Any) -> Tokenizer | None:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return backend if isinstance(backend, Tokenizer) else None


def differences(tokenizer: Any, definition: Definition) -> list[Repair]:
    """The first difference of each kind, described as the repair that it needs."""
    checks = (
        _ids,
        _added_tokens,
        pipeline_differences,
        _prompt,
        _roles,
        _chat_templates,
    )
    found = (next(check(tokenizer, definition), None) for check in checks)
    return [difference for difference in found if difference]


def pipeline_differences(tokenizer: Any, definition: Definition) -> Iterator[Repair]:
    yield from _texts(tokenizer, definition)
    yield from _steps(tokenizer, definition)


def _texts(tokenizer: Any, definition: Definition) -> Iterator[Repair]:
    source = definition.source
    if not source.pipeline:
        return
    loaded = _as_library(tokenizer)
    reference = source.library or _backend_library(definition.backend)
    unknown = definition.vocab.get(source.roles.get("unk_token", ""))
    added = definition.added.ids

    def difference(what: str, text: str) -> Repair:
        name = class_name(tokenizer)
        detail = f"{name} gave other {what} than this file for {quote(text, 30)}"
        return Repair(Kind.PIPELINE, source.file, detail)

    for text in PROBES:
        if source.library and any(token in text for token in added):
            continue
        ids = reference.encode(text)
        if loaded.encode(text) != ids:
            yield difference("ids", text)
        # SentencePiece decodes its unknown token to a sign of its own.
        elif unknown not in ids and loaded.decode(ids) != reference.decode(ids):
            yield difference("text", text)

    tokens = list(added)
    for token in dict.fromkeys(tokens[:4] + tokens[-4:]):
        text = f"one{token}two {token} three\n{token}\n"
        ids = loaded.encode(text)
        if not source.library:
            if ids != reference.encode(text):
                yield difference("ids", text)
        elif added[token] not in ids and not definition.settings.get(
            "split_special_tokens"
        ):
            yield difference("ids", text)


def splitting_of(backend: Tokenizer) -> list[Json]:
    """The steps before the model, less the options that cannot change an id."""
    stages = (backend.normalizer, backend.pre_tokenizer)
    return [
        {key: value for key, value in step.items() if key != "trim_offsets"}
        for stage in stages
        if stage is not None
        for step in steps_of(json.loads(stage.__getstate__()))
    ]


def _steps(tokenizer: Any, definition: Definition) -> Iterator[Repair]:
    """Differences that only some text would show, which the probes may lack."""
    source, backend = definition.source, backend_of(tokenizer)
    if not backend or not source.pipeline or source.file != PIPELINE:
        return

    def traits(of: Tokenizer) -> object:
        options = [getattr(of.model, name, False) for name in _MODEL_OPTIONS]
        return splitting_of(of), options

    if traits(backend) != traits(definition.backend):
        detail = f"{class_name(tokenizer)} built other steps than this file has"
        yield Repair(Kind.PIPELINE, PIPELINE, detail)


def _backend_library(backend: Tokenizer) -> Library:
    return Library(
        "tokenizers",
        lambda text: backend.encode(text, add_special_tokens=False).ids,
        # vLLM's detokenizer bypasses a `decode` that a class sets on the instance.
        lambda ids: Tokenizer.decode(backend, ids, skip_special_tokens=False),
    )


def _as_library(tokenizer: Any) -> Library:
    if backend := backend_of(tokenizer):
        # transformers sets both anew for each call.
        backend.no_truncation()
        backend.no_padding()
        return _backend_library(backend)
    return Library(
        "transformers",
        lambda text: tokenizer.encode(text, add_special_tokens=False),
        lambda ids: tokenizer.decode(ids, clean_up_tokenization_spaces=False),
    )


def _ids(tokenizer: Any, definition: Definition) -> Iterator[Repair]:
    vocab = tokenizer.get_vocab()
    if definition.vocab.items() <= vocab.items():
        return
    for text, index in definition.vocab.items():
        if vocab.get(text) != index:
            token = definition.added.by_id.get(index)
            yield Repair(
                Kind.ADDED_TOKENS if token else Kind.PIPELINE,
                token.file if token else definition.source.file,
                f"{quote(text)} got the id {vocab.get(text)}, not {index}",
            )


def _added_tokens(tokenizer: Any, definition: Definition) -> Iterator[Repair]:
    if not definition.source.pipeline:
        return
    loaded = tokenizer.added_tokens_decoder
    special = definition.special
    listed = {token.content for token in special.all}
    implied = {special.text_of(role) for role in special.implied}
    for index, token in definition.added.by_id.items():
        if index not in loaded:
            if token.content not in implied:
                detail = f"{quote(token.content)} was not kept as one token"
                yield Repair(Kind.ADDED_TOKENS, token.file, detail)
            continue
        for flag, value in token.flags.items():
            # A class may mark a listed token as special though its entry does not.
            excused = flag == "special" and token.content in listed and not value
            if getattr(loaded[index], flag) != value and not excused:
                detail = f"{quote(token.content)} lost its setting {flag}={value}"
                yield Repair(Kind.ADDED_TOKENS, token.file, detail)


def _prompt(tokenizer: Any, definition: Definition) -> Iterator[Repair]:
    if (wanted := definition.prompt) is None:
        return
    bare = _as_library(tokenizer).encode("a")
    backend = backend_of(tokenizer)
    ids = backend.encode("a").ids if backend else tokenizer.encode("a")
    if ids != [*wanted.before, *bare, *wanted.after]:
        framing = " ".join(map(str, [*wanted.before, "<prompt>", *wanted.after]))
        detail = f"prompts were not framed by the ids that the files ask for: {framing}"
        yield Repair(Kind.PROMPT_TOKENS, CONFIG, detail)


def _roles(tokenizer: Any, definition: Definition) -> Iterator[Repair]:
    if definition.folder.spare_table(SENTENCE_CONFIG).get("do_lower_case"):
        return  # vLLM lowercases the special tokens of such a model on purpose.
    special = definition.special
    has_class = definition.classes.name and not definition.classes.unknown
    for role, token in special.named.items():
        loaded = getattr(tokenizer, role, None)
        # An implied role is needed only where no class is there to assume one.
        optional = role in special.implied and (loaded or has_class)
        if token and not optional and str(loaded) != token.content:
            detail = f"{role} was {quote(loaded)}, not {quote(token.content)}"
            yield Repair(Kind.SPECIAL_TOKENS, token.file, detail)

    declared = {token.content for token in special.all}
    loaded_special = set(tokenizer.all_special_tokens)
    for token in special.unnamed:
        if (
            token.content not in loaded_special
            and token.content not in definition.vocab
        ):
            detail = f"the special token {quote(token.content)} was dropped"
            yield Repair(Kind.SPECIAL_TOKENS, token.file, detail)
    if definition.source.file == PIPELINE and definition.source.pipeline:
        for text in sorted(loaded_special - declared):
            if text and text not in definition.vocab:
                detail = f"the class made up the token {quote(text)}"
                yield Repair(Kind.CLASS, definition.classes.file, detail)


def _chat_templates(tokenizer: Any, definition: Definition) -> Iterator[Repair]:
    wanted = definition.templates
    loaded = tokenizer.chat_template
    if wanted and templates_by_name(loaded) != wanted.by_name:
        yield Repair(Kind.CHAT_TEMPLATE, wanted.file, "its chat template was not used")
