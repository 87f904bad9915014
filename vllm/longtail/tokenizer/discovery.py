"""Find the models under the paths that a user names."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from vllm.longtail.checkpoint.folder import (
    CONFIG,
    MODEL_CONFIG,
    PIPELINE,
    TEKKEN,
    VOCAB_JSON,
)

MAX_DEPTH = 16
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".ckpt", ".onnx")

_TOKENIZER_FILES = frozenset(
    {CONFIG, PIPELINE, TEKKEN, VOCAB_JSON, "tokenizer.model", "tiktoken.model"}
)
_MODEL_FILES = frozenset({MODEL_CONFIG, "params.json"})


def find_models(paths: Iterable[str]) -> list[str]:
    """Each model once. A path that leads to none is kept, to be reported on."""
    models: dict[str, str] = {}
    for path in paths:
        root = Path(path)
        if root.name in _TOKENIZER_FILES | _MODEL_FILES and os.path.lexists(root):
            root = root.parent
        found = [str(model) for model in _walk(root, set(), 0)] if path else []
        for model in found or [path]:
            models.setdefault(os.path.realpath(model), model)
    return list(models.values())


def _walk(folder: Path, seen: set[str], depth: int) -> Iterator[Path]:
    real = os.path.realpath(folder)
    if real in seen or depth > MAX_DEPTH:
        return
    seen.add(real)
    try:
        names = sorted(entry.name for entry in folder.iterdir())
    except PermissionError:
        yield folder
        return
    except OSError:
        return

    def below(prefix: str = "") -> Iterator[Path]:
        for name in names:
            if name.startswith(prefix) and not name.startswith("."):
                yield from _walk(folder / name, seen, depth + 1)

    has_weights = any(name.endswith(WEIGHT_SUFFIXES) for name in names)
    has_config = not _MODEL_FILES.isdisjoint(names)
    if not _TOKENIZER_FILES.isdisjoint(names) or (has_config and has_weights):
        # A model's other subfolders (onnx/, 1_Pooling/) are parts of it.
        yield folder
        yield from below("checkpoint")
    elif inner := list(below()):
        yield from inner
    elif has_config or has_weights:
        yield folder
