"""tokenizer.json, which holds a whole pipeline."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vllm.longtail.checkpoint.folder import CONFIG, PIPELINE, Folder, Json
from vllm.longtail.checkpoint.report import Kind
from vllm.longtail.checkpoint.text import DOWNLOAD_AGAIN

from ..classes import Classes, TokenizerClass, family
from ..tokens import read_tokens
from . import word_lists
from .source import Source, byte_level, space_decoders, steps_of

# Settings that the classes of transformers 4 and 5 both put before the file's.
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
# Classes that add a step which tokenizer.json does not record.
_EXTENDING_FAMILIES = ("Siglip2", "RoFormer")


def read(folder: Folder, settings: Json, classes: Classes) -> Source:
    cls = classes.intended
    pipeline = dict(folder.table(PIPELINE))
    model = pipeline.get("model")
    if not isinstance(model, dict) or not (vocab := _vocabulary(model.get("vocab"))):
        cause = "holds no vocabulary of tokens with whole numbers for ids."
        raise folder.error(PIPELINE, f"{cause} {DOWNLOAD_AGAIN}")
    added = read_tokens(folder, PIPELINE, "added_tokens", pipeline.get("added_tokens"))
    source = Source(
        PIPELINE, cls, vocab, added=added, post_processor=pipeline.get("post_processor")
    )
    if any(family(c) in _EXTENDING_FAMILIES for c in classes.candidates):
        return source

    if _lost_byte_level(pipeline, vocab):
        pipeline |= _byte_level_stages(folder, settings, classes)
    if cls:
        _apply_settings(pipeline, settings, cls, folder)
    if pipeline.get("decoder") is None and (decoder := _implied_decoder(pipeline)):
        folder.report.repair(Kind.PIPELINE, PIPELINE, "added the missing decoder")
        pipeline["decoder"] = decoder
    if model.get("dropout"):
        folder.report.repair(Kind.PIPELINE, PIPELINE, "turned BPE dropout off")
        model = {**model, "dropout": None}

    def build(base: Mapping[str, int]) -> Json:
        return {**pipeline, "model": _with_vocabulary(model, vocab, base)}

    return replace(source, pipeline=build)


def _vocabulary(entries: Any) -> dict[str, int] | None:
    if isinstance(entries, dict):
        return entries if word_lists.is_vocabulary(entries) else None
    try:
        vocab = {piece: index for index, (piece, _) in enumerate(entries)}
    except (TypeError, ValueError):
        return None
    return vocab if set(map(type, vocab)) == {str} else None


def _with_vocabulary(
    model: Json, old: Mapping[str, int], new: Mapping[str, int]
) -> Json:
    if new is old:
        return model
    if isinstance(model["vocab"], dict):
        return {**model, "vocab": dict(new)}
    texts = {index: text for text, index in new.items()}
    scored = enumerate(model["vocab"])
    return {**model, "vocab": [[texts.get(i, t), score] for i, (t, score) in scored]}


def _step(pipeline: Json, kind: str) -> Json | None:
    steps = [
        *steps_of(pipeline.get("normalizer")),
        *steps_of(pipeline.get("pre_tokenizer")),
    ]
    return next((step for step in steps if step.get("type") == kind), None)


def _lost_byte_level(pipeline: Json, vocab: Mapping[str, int]) -> bool:
    """A wrong class that loads a byte-level vocabulary saves it without that step."""
    has_spaces = " " in vocab or "▁" in vocab
    return (
        _step(pipeline, "ByteLevel") is None
        and not has_spaces
        and word_lists.is_byte_level(vocab)
    )


def _byte_level_stages(folder: Folder, settings: Json, classes: Classes) -> Json:
    for cls in classes.candidates:
        template = word_lists.class_pipeline(cls, settings, {})
        if template and _step(template, "ByteLevel"):
            detail = f"has lost its byte-level step, so used that of {cls.__name__}"
            folder.report.repair(Kind.PIPELINE, PIPELINE, detail)
            return {k: template[k] for k in ("normalizer", "pre_tokenizer", "decoder")}
    raise folder.error(
        PIPELINE,
        "has a byte-level vocabulary but no byte-level step, so it would drop every "
        f"space, and its split pattern is lost. Use the base model's {PIPELINE}.",
    )


def _apply_settings(
    pipeline: Json, settings: Json, cls: TokenizerClass, folder: Folder
) -> None:
    for stage, kind, options in (
        ("normalizer", "BertNormalizer", _BERT_OPTIONS),
        ("pre_tokenizer", "ByteLevel", {"add_prefix_space": "add_prefix_space"}),
    ):
        step = pipeline.get(stage)
        if not isinstance(step, dict) or step.get("type") != kind:
            continue
        for setting, option in options.items():
            value = settings.get(setting)
            if value in (None, step.get(option)):
                continue
            if _honours(cls, settings, stage, kind):
                step = pipeline[stage] = {**step, option: value}
                detail = f"{setting} is {value}, and overrides {PIPELINE}"
                folder.report.warn(CONFIG, detail)


def _honours(cls: TokenizerClass, settings: Json, stage: str, kind: str) -> bool:
    """Whether the class has such a step of its own for the setting to act on."""
    template = word_lists.class_pipeline(cls, settings, {}) or {}
    return any(step.get("type") == kind for step in steps_of(template.get(stage)))


def _implied_decoder(pipeline: Json) -> Json | None:
    if _step(pipeline, "ByteLevel"):
        return byte_level(use_regex=True)
    model = pipeline["model"]
    if model.get("byte_fallback"):
        metaspace = _step(pipeline, "Metaspace") or {"prepend_scheme": "never"}
        strip = _step(pipeline, "Prepend") or metaspace.get("prepend_scheme") != "never"
        return {"type": "Sequence", "decoders": space_decoders(strip=bool(strip))}
    if prefix := model.get("continuing_subword_prefix"):
        return {"type": "WordPiece", "prefix": prefix, "cleanup": True}
    return _step(pipeline, "Metaspace")
