"""Whether a vocabulary can be the model's."""

import re
from collections.abc import Collection, Mapping

from vllm.longtail.checkpoint.folder import MODEL_CONFIG, Folder
from vllm.longtail.checkpoint.model_config import token_ids
from vllm.longtail.checkpoint.report import quote_some

# A few words past the end come from a careless add_tokens, not from another model.
MAX_WORDS_WITHOUT_ROW = 16

# Markers such as <image> may have embeddings of their own, and are rare in text.
_MARKER = re.compile(r"<.+>|\[.+\]")
_REMEDY = "Name the model's own with --tokenizer, or pass --skip-tokenizer-init."


def check_embedding(
    folder: Folder,
    file: str,
    vocab: Mapping[str, int],
    rows: int,
    *,
    special: Collection[str],
    in_every_prompt: Collection[int],
) -> None:
    size = max(vocab.values()) + 1
    ends = token_ids(folder, "eos_token")
    if size < rows * 2 / 3 and ends and size <= min(ends) < rows:
        raise folder.error(
            file,
            f"has {size} tokens, but the model has {rows} and ends its text with id "
            f"{ends[0]} ({MODEL_CONFIG}), so this is another model's vocabulary. "
            + _REMEDY,
        )
    if size < rows * 2 / 3:
        detail = f"has {size} tokens for a model with {rows}; is it the model's own?"
        folder.report.warn(file, detail)
    if size <= rows:
        return

    outside = sorted((t for t, i in vocab.items() if i >= rows), key=vocab.__getitem__)
    words = [t for t in outside if t not in special and not _MARKER.fullmatch(str(t))]
    needed = [t for t in outside if vocab[t] in in_every_prompt]
    where = f"past the model's embedding of {rows} rows"
    if len(words) > MAX_WORDS_WITHOUT_ROW:
        cause = f"has {len(words)} ordinary tokens {where}. {_REMEDY}"
        raise folder.error(file, cause)
    if needed:
        cause = f"puts {quote_some(needed)} in every prompt, with an id {where}."
        raise folder.error(file, f"{cause} {_REMEDY}")
    folder.report.warn(file, f"prompts must not hold {quote_some(outside)}: {where}")
