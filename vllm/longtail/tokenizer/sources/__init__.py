"""The vocabulary formats, and the choice of the one that defines a tokenizer."""

from transformers import TokenizersBackend

from vllm.longtail.checkpoint.folder import (
    CONFIG,
    MERGES,
    PIPELINE,
    TEKKEN,
    VOCAB_JSON,
    VOCAB_TXT,
    Folder,
    Json,
)
from vllm.longtail.checkpoint.report import CheckpointError, quote_some

from ..classes import Classes, TokenizerClass, vocabulary_files
from ..special_tokens import SpecialTokens
from . import pipeline_file, rank_file, sentencepiece_model, word_lists
from .source import Source


class NoVocabularyError(CheckpointError):
    pass


def read_source(
    folder: Folder, settings: Json, classes: Classes, special: SpecialTokens
) -> Source:
    cls = classes.named if classes.unknown and PIPELINE in folder else classes.intended
    if cls and (file := _file_of_python_class(folder, cls)):
        return Source(file, cls)
    if PIPELINE in folder:
        return pipeline_file.read(folder, settings, classes)
    if TEKKEN in folder:
        folder.table(TEKKEN)
        return Source(TEKKEN, None)

    present = _model_files(folder) | (folder.names & {VOCAB_JSON, MERGES, VOCAB_TXT})
    # A class tells its own vocabulary from another model's leftovers.
    wanted = (present & vocabulary_files(c) for c in classes.candidates)
    names = next(filter(None, wanted), present)
    formats = {VOCAB_JSON if name == MERGES else name for name in names}
    if len(formats) > 1:
        raise folder.error(
            min(formats),
            f"is one of several vocabularies ({quote_some(sorted(formats))}), and "
            "nothing says which is the model's. Remove the others.",
        )
    if not formats:
        raise NoVocabularyError(
            folder.path / PIPELINE,
            "is absent, and so is every other vocabulary file (a SentencePiece "
            f"model, {VOCAB_JSON} with {MERGES}, {VOCAB_TXT}, a tiktoken rank file). "
            "Copy it from the base model, or name that model with --tokenizer.",
        )
    name = formats.pop()
    if name == VOCAB_JSON:
        return word_lists.read_bpe(folder, settings, classes, special)
    if name == VOCAB_TXT:
        return word_lists.read_word_pieces(folder, settings, classes, special)
    if rank_file.is_rank_file(folder, name):
        return rank_file.read(folder, name, settings)
    return sentencepiece_model.read(folder, name, settings, classes)


def is_model_file(name: str) -> bool:
    """Whether the name is that of a SentencePiece model or a rank file."""
    return name.endswith((".model", ".tiktoken")) and not name.startswith(".")


def _model_files(folder: Folder) -> set[str]:
    names = set(filter(is_model_file, folder.names))
    # Audio models keep other things in files with this ending.
    return names & {"tokenizer.model", "tiktoken.model"} or names


def _file_of_python_class(folder: Folder, cls: TokenizerClass) -> str | None:
    """A file of a class that is written in Python, and so never reads a pipeline."""
    if issubclass(cls, TokenizersBackend):
        return None
    if files := vocabulary_files(cls):
        return min(files & folder.names, default=None)
    # Byte and character tokenizers need no vocabulary.
    return None if PIPELINE in folder else CONFIG
