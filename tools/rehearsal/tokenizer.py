"""A tokenizer with one token per byte, and every family's markers for images."""

from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY_SIZE = 320
_SPECIAL_TOKENS = (
    *("<pad>", "<bos>", "<eos>"),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
    *("<img>", "</img>", "<IMG_CONTEXT>", "<video>"),
    *("<start_of_image>", "<end_of_image>", "<image_soft_token>"),
    *("\n" * count for count in range(1, 5)),  # Gemma 3 looks these up
)
_BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
_UNUSED = range(len(_SPECIAL_TOKENS) + len(_BYTES), VOCABULARY_SIZE)
TOKEN_IDS = {
    token: index
    for index, token in enumerate(
        [*_SPECIAL_TOKENS, *_BYTES, *(f"unused{index}" for index in _UNUSED)]
    )
}


def make_tokenizer(markers: Iterable[str] = (), **named_tokens: str) -> Any:
    """`markers` are further special tokens, which take the places of unused ones."""
    from transformers import PreTrainedTokenizerFast

    added = [each for each in dict.fromkeys(markers) if each not in TOKEN_IDS]
    tokens = list(TOKEN_IDS)
    tokens[_UNUSED.start : _UNUSED.start + len(added)] = added
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*_SPECIAL_TOKENS, *added])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<bos>",
        eos_token="<eos>",
        extra_special_tokens=named_tokens,
    )
