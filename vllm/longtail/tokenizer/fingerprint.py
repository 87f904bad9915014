"""Recognize checkpoints whose tokenizers must get the same verdict."""

import hashlib
from pathlib import Path

from vllm.longtail.checkpoint import folder as files
from vllm.longtail.checkpoint.folder import Folder
from vllm.longtail.checkpoint.model_config import embedding_rows, token_ids
from vllm.longtail.checkpoint.report import CheckpointError

from .sources import is_model_file
from .special_tokens import ROLES

_DEFINING_FILES = (
    *(files.CONFIG, files.PIPELINE, files.SPECIAL_TOKENS, files.ADDED_TOKENS),
    *(files.TEMPLATE, files.TEMPLATE_JSON, files.PROCESSOR_CONFIG),
    files.SENTENCE_CONFIG,
)
_OTHER_VOCABULARIES = (files.VOCAB_JSON, files.MERGES, files.VOCAB_TXT, files.TEKKEN)
_MODEL_KEYS = ("model_type", "model_name", "tokenizer_class", "chat_template")


def is_tokenizer_file(name: str) -> bool:
    is_listed = name in (*_DEFINING_FILES, *_OTHER_VOCABULARIES) or is_model_file(name)
    return is_listed and name not in (files.PROCESSOR_CONFIG, files.SENTENCE_CONFIG)


def fingerprint(path: Path) -> str | None:
    """A digest of all that a definition is read from; None if that is unreadable.

    It leaves out code, and files that only a model-specific class opens.
    """
    folder = Folder(path)
    try:
        folder.resave_all()
        others = {
            n for n in folder.names if n in _OTHER_VOCABULARIES or is_model_file(n)
        }
        read = folder.names.intersection(_DEFINING_FILES)
        names = sorted(read if files.PIPELINE in folder else read | others)
        model_config = folder.table(files.MODEL_CONFIG)
        facts = (
            [
                (name, hashlib.sha256(folder.read_bytes(name)).digest())
                for name in names + folder.named_templates()
            ],
            sorted(others | {name for name in folder.names if name.endswith(".py")}),
            sorted(folder.resaved),
            [model_config.get(key) for key in _MODEL_KEYS],
            [token_ids(folder, role) for role in ROLES],
            embedding_rows(folder),
        )
    except CheckpointError:
        return None
    return hashlib.sha256(ascii(facts).encode()).hexdigest()
