"""Whether a checkpoint's output head is its embedding."""

import re
from collections.abc import Collection
from typing import Any

from .headers import Header
from .names import unwrapped

# Two roundings of one matrix differ by less than this.
ROUNDING: dict[str, Any] = {"rtol": 2**-7, "atol": 1e-6}

_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|wte|word_embeddings|tok_embeddings|embed_in|embeddings?)"
    r"\.weight$"
)
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|output_layer)\.weight$|^output\.weight$")
# Parts with a vocabulary of their own.
_NOT_THE_TEXT_MODEL = re.compile(
    r"\.\d+\.|mtp|talker|vis(ion|ual)|audio|speech|encoder|token2wav|qformer"
)


def embedding_and_head(names: Collection[str]) -> tuple[str | None, str | None]:
    """Their names in the checkpoint, where there is just one of each."""
    found: list[list[str]] = [[], []]
    for name in names:
        if ".layers." not in name and not _NOT_THE_TEXT_MODEL.search(name):
            for pattern, matches in zip((_EMBEDDING, _HEAD), found, strict=True):
                if pattern.search(unwrapped(name)):
                    matches.append(name)
    embedding, head = (each[0] if len(each) == 1 else None for each in found)
    return embedding, head


def is_tied(config: Any) -> bool:
    parts = config, config.get_text_config()
    return any(getattr(part, "tie_word_embeddings", False) for part in parts)


def has_own_head(tensors: Header) -> bool:
    """A head with no embedding beside it is the one matrix that both share."""
    embedding, head = embedding_and_head(tensors)
    head = head or next((n for n in tensors if n.endswith("lm_head.weight")), None)
    if head is None:
        return False
    alike = (entry.shape == tensors[head].shape for entry in tensors.values())
    return embedding is not None or sum(alike) > 1
