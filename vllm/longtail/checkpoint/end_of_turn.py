"""The token that ends a turn, where only the chat template knows it."""

from collections.abc import Collection
from typing import Any

_QUESTION, _ANSWER, _NEXT = "Question", "4f2a-answer", "4f2a-next"


def missing_end_of_turn(tokenizer: Any, ends: Collection[int]) -> str | None:
    """The marker that follows the assistant's words, unless the turn ends anyway."""
    if not getattr(tokenizer, "chat_template", None):
        return None
    chat = [
        {"role": role, "content": text}
        for role, text in (("user", _QUESTION), ("assistant", _ANSWER), ("user", _NEXT))
    ]
    try:
        last, between = (
            tokenizer.apply_chat_template(turns, tokenize=False)
            .partition(_ANSWER)[2]
            .partition(_NEXT)[0]
            .strip()
            for turns in (chat[:2], chat)
        )
    except Exception:  # a template for another use, such as reranking
        return None
    added = {k: v for k, v in tokenizer.get_added_vocab().items() if k.strip()}
    # Some templates end a turn only by starting the next.
    opening = [token for token in added if (last or between).startswith(token)]
    marker = max(opening, key=len, default=None)
    is_ended = any(
        index in ends and (token == marker or token in between)
        for token, index in added.items()
    )
    return None if is_ended else marker
