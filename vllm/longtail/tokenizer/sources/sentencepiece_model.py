"""A SentencePiece model."""

import base64
import re
from collections.abc import Mapping
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece import SentencePieceProcessor

from vllm.longtail.checkpoint.folder import CONFIG, MODEL_CONFIG, PIPELINE, Folder, Json
from vllm.longtail.checkpoint.report import summarize
from vllm.longtail.checkpoint.text import DOWNLOAD_AGAIN, reject_failed_download

from ..classes import Classes, TokenizerClass, family, vocabulary_files
from ..tokens import Token
from .source import (
    Library,
    Source,
    assemble,
    isolate,
    merges_for,
    replace_text,
    space_decoders,
)

# Families whose ids are the model file's own, and how they frame a prompt by
# default. Other classes shift the ids or rewrite the text first.
_PLAIN_FAMILIES: dict[str, dict[str, bool]] = {
    "Llama": {"add_bos_token": True},
    "CodeLlama": {"add_bos_token": True},
    "Gemma": {"add_bos_token": True},
    "T5": {"add_eos_token": True},
}
# Model types that open a prompt as Llama does, but have no class of their own.
_LLAMA_LIKE = ("llama", "mistral", "mixtral")
_PLAIN_FILES = ("tokenizer.model", "spiece.model")
_MAX_SENTINELS = 100_000

# Values of the model file's enums.
_UNIGRAM, _BPE = 1, 2
_NORMAL, _USER_DEFINED = 1, 4


def read_whole(folder: Folder, name: str) -> Any:
    """The parsed file. One that is damaged is refused."""
    data = folder.read_bytes(name)
    with folder.reading(name):
        reject_failed_download(data[:200].decode("latin-1"))
    try:
        model = _parse(data)
    except DecodeError:
        model = None
    # The options come last in the file, so a cut between pieces loses them.
    if model is None or not model.HasField("normalizer_spec"):
        cause = f"is cut short, or is not a SentencePiece model. {DOWNLOAD_AGAIN}"
        raise folder.error(name, cause)
    return model


def read(folder: Folder, name: str, settings: Json, classes: Classes) -> Source:
    model = read_whole(folder, name)
    cls = next((c for c in classes.candidates if _reads(c, name)), None)
    if cls and family(cls) not in _PLAIN_FAMILIES:
        return Source(name, cls)
    if not cls and name not in _PLAIN_FILES:
        raise folder.error(
            name,
            "does not fix its ids: models with such a file number its pieces in "
            f"different ways. Set tokenizer_class in {CONFIG}, or add {PIPELINE}.",
        )
    if model.trainer_spec.model_type not in (_UNIGRAM, _BPE):
        cause = f"is a word or character model, which needs the model's {PIPELINE}."
        raise folder.error(name, cause)

    if settings.get("add_prefix_space") is False:
        model.normalizer_spec.add_dummy_prefix = False
    try:
        processor = SentencePieceProcessor(model_proto=model.SerializeToString())
    except (RuntimeError, ValueError) as error:
        # Its newer releases reject some pieces that transformers can still use.
        folder.report.warn(name, f"not verified: sentencepiece gave {summarize(error)}")
        return Source(name, cls)

    pieces = processor.id_to_piece(list(range(len(processor))))
    vocab = {piece: index for index, piece in enumerate(pieces)}
    ids = {
        "bos_token": processor.bos_id(),
        "eos_token": processor.eos_id(),
        "unk_token": processor.unk_id(),
        "pad_token": processor.pad_id(),
    }
    llama_like = folder.table(MODEL_CONFIG).get("model_type") in _LLAMA_LIKE
    return Source(
        name,
        cls,
        vocab,
        lambda base: _pipeline(model, base, settings.get("legacy") is not False),
        Library("sentencepiece", processor.encode, processor.decode),
        added=_sentinels(folder, name, cls, settings, vocab),
        roles={role: pieces[index] for role, index in ids.items() if index >= 0},
        switches=_PLAIN_FAMILIES.get(family(cls), {"add_bos_token": llama_like}),
    )


def _parse(data: bytes) -> Any:
    # transformers picks the one copy of the schema that a process may register.
    from transformers.convert_slow_tokenizer import import_protobuf

    return import_protobuf().ModelProto.FromString(data)


def _reads(cls: TokenizerClass, name: str) -> bool:
    files = vocabulary_files(cls)
    # transformers offers tokenizer.model to every class that wants a model file.
    renamed = name == "tokenizer.model" and any(f.endswith(".model") for f in files)
    return name in files or renamed


def _sentinels(
    folder: Folder,
    name: str,
    cls: TokenizerClass | None,
    settings: Json,
    vocab: Mapping[str, int],
) -> list[Token]:
    """T5's <extra_id_N> tokens, which count down from the last id."""
    count = settings.get("extra_ids", 100)
    numbered = "<extra_id_0>" in str(settings.get("added_tokens_decoder"))
    if family(cls) != "T5" or numbered or "▁<extra_id_0>" in vocab:
        return []
    if type(count) is not int or not 0 <= count <= _MAX_SENTINELS:
        cause = f"extra_ids is not a number from 0 to {_MAX_SENTINELS}. Correct it."
        raise folder.error(CONFIG, cause)
    last = len(vocab) + count - 1
    return [
        Token(text, name, {"special": True}, vocab.get(text, last - number))
        for number, text in enumerate(f"<extra_id_{n}>" for n in range(count))
    ]


def _pipeline(model: Any, vocab: Mapping[str, int], legacy: bool) -> Json:
    options = model.normalizer_spec
    texts = {index: text for text, index in vocab.items()}
    pieces = [(texts[i], p.score, p.type) for i, p in enumerate(model.pieces)]
    symbols = [text for text, _, kind in pieces if kind == _USER_DEFINED]

    normalizers = []
    if options.precompiled_charsmap:
        table = base64.b64encode(options.precompiled_charsmap).decode()
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": table})
    if options.remove_extra_whitespaces:
        # After a special token a space is not at the start of the prompt.
        start = r"\A +|" if legacy or not options.add_dummy_prefix else ""
        normalizers.append(replace_text({"Regex": start + r" +\z| +(?= )"}, ""))
    pre_tokenizers = []
    if options.add_dummy_prefix and legacy:
        normalizers.append({"type": "Prepend", "prepend": "▁"})
    elif options.add_dummy_prefix and options.remove_extra_whitespaces:
        pre_tokenizers.append(_metaspace("▁", "first"))
    elif options.add_dummy_prefix:
        # Metaspace adds no mark to a prompt that starts with one; SentencePiece
        # does. So a real space is put first, and then turned into the mark.
        pre_tokenizers += [_metaspace(" ", "first"), _metaspace("▁", "never")]
    normalizers.append(replace_text({"String": " "}, "▁"))
    if symbols:
        longest_first = sorted(symbols, key=len, reverse=True)
        pre_tokenizers.append(isolate("|".join(map(re.escape, longest_first))))

    trainer = model.trainer_spec
    core: Json = {"byte_fallback": trainer.byte_fallback}
    if trainer.model_type == _UNIGRAM:
        scored = [[text, score] for text, score, _ in pieces]
        core |= {"type": "Unigram", "unk_id": trainer.unk_id, "vocab": scored}
    else:
        priorities = {text: -score for text, score, kind in pieces if kind == _NORMAL}
        core |= {
            "type": "BPE",
            "unk_token": texts[trainer.unk_id],
            "fuse_unk": True,
            # No merge builds a user-defined symbol; it is looked up whole.
            "ignore_merges": bool(symbols),
            "vocab": dict(vocab),
            "merges": merges_for(priorities),
        }
    return assemble(
        core,
        normalizers=normalizers,
        pre_tokenizers=pre_tokenizers,
        decoders=space_decoders(strip=options.add_dummy_prefix),
    )


def _metaspace(mark: str, scheme: str) -> Json:
    options = {"replacement": mark, "prepend_scheme": scheme, "split": False}
    return {"type": "Metaspace", **options}
