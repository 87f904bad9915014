"""The tokens that go before and after every prompt."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from vllm.longtail.checkpoint.folder import CONFIG, Folder, Json
from vllm.longtail.checkpoint.report import quote

from .classes import TokenizerClass, family
from .special_tokens import SpecialTokens

# In transformers 4, these classes rewrite tokenizer.json's post-processor from
# add_bos_token and add_eos_token. For the others, `false` takes nothing away.
_SWITCHED_FAMILIES = ("Llama", "CodeLlama", "Gemma", "GPTNeoX", "Cohere")


@dataclass(frozen=True)
class PromptTokens:
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()


def from_post_processor(state: Json | None) -> PromptTokens:
    """Read a serialized post-processor."""
    match state:
        case {"type": "Sequence", "processors": steps}:
            before: tuple[int, ...] = ()
            after: tuple[int, ...] = ()
            for step in map(from_post_processor, steps):
                before, after = step.before + before, after + step.after
            return PromptTokens(before, after)
        case {"cls": [_, first], "sep": [_, last]}:
            return PromptTokens((first,), (last,))
        case {"single": pieces, "special_tokens": table}:
            sides: list[list[int]] = [[]]
            for piece in pieces:
                if "SpecialToken" in piece:
                    sides[-1] += table[piece["SpecialToken"]["id"]]["ids"]
                else:
                    sides.append([])
            return PromptTokens(tuple(sides[0]), tuple(sides[-1]))
    return PromptTokens()


def named_ids(state: Json | None) -> Iterator[tuple[str, int]]:
    """The tokens of a serialized post-processor, with the ids that it gives them."""
    match state:
        case {"type": "Sequence", "processors": steps}:
            for step in steps:
                yield from named_ids(step)
        case {"cls": [first, first_id], "sep": [last, last_id]}:
            yield from ((first, first_id), (last, last_id))
        case {"special_tokens": table}:
            for entry in table.values():
                yield from zip(entry["tokens"], entry["ids"], strict=False)


def apply_switches(
    stated: PromptTokens,
    folder: Folder,
    switches: Json,
    cls: TokenizerClass | None,
    special: SpecialTokens,
    vocab: Mapping[str, int],
) -> PromptTokens:
    """Apply add_bos_token and add_eos_token to what the vocabulary file states."""

    def side(ids: tuple[int, ...], role: str) -> tuple[int, ...]:
        wanted, text = switches.get(f"add_{role}"), special.text_of(role)
        if wanted is None or text is None:
            return ids
        is_switched = family(cls) in _SWITCHED_FAMILIES
        if not wanted:
            return () if is_switched and ids == (vocab.get(text),) else ids
        if is_switched and len(ids) == 1 and text in vocab:
            return (vocab[text],)
        if not ids and text not in vocab:
            raise folder.error(
                CONFIG,
                f"add_{role} asks for {quote(text)}, which is not in the "
                f"vocabulary. Correct {role}, or set add_{role} to false.",
            )
        return ids or (vocab[text],)

    return PromptTokens(
        side(stated.before, "bos_token"), side(stated.after, "eos_token")
    )


def as_post_processor(
    tokens: PromptTokens, vocab: Mapping[str, int], replacing: Json | None
) -> Json:
    """Serialize `tokens`, keeping the offset handling of the one it replaces."""
    wanted = {*tokens.before, *tokens.after}
    texts = {index: text for text, index in vocab.items() if index in wanted}

    def template(sequence: str, type_id: int) -> list[Json]:
        def marks(ids: tuple[int, ...]) -> list[Json]:
            return [{"SpecialToken": {"id": texts[i], "type_id": type_id}} for i in ids]

        middle = {"Sequence": {"id": sequence, "type_id": type_id}}
        return [*marks(tokens.before), middle, *marks(tokens.after)]

    state = {
        "type": "TemplateProcessing",
        "single": template("A", 0),
        "pair": template("A", 0) + template("B", 1),
        "special_tokens": {
            text: {"id": text, "ids": [index], "tokens": [text]}
            for index, text in texts.items()
        },
    }
    steps = (replacing or {}).get("processors", [replacing])
    kept = [step for step in steps if step and step.get("type") == "ByteLevel"]
    return {"type": "Sequence", "processors": [*kept, state]} if kept else state
