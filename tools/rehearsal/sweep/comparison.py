"""Hold the engine's answer to transformers in fp32, and show that this could fail."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from tools.rehearsal.mock.compiler import unmocked
from tools.rehearsal.reference import require
from tools.rehearsal.sweep.media import SAMPLING_RATE

_PROCESSOR_ARGUMENTS = {"image": "images", "video": "videos", "audio": "audio"}
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_TYPES_ONLY_ON_REQUEST = ("cosmos3_edge",)


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    tokens: list[int]  # the prompt's, and then the answer's
    # By the position of a token: the engine's log-probabilities of what follows it.
    logprobs: Mapping[int, Mapping[int, float]]
    text: str = ""  # the prompt's, if it has an image or a sound
    media: tuple[str, Any] | None = None  # its modality, and the data

    @classmethod
    def of(cls, output: Any) -> "Answer":
        prompt, completion = list(output.prompt_token_ids), output.outputs[0]
        rows = dict(enumerate((output.prompt_logprobs or [None])[1:]))
        rows |= enumerate(completion.logprobs, len(prompt) - 1)
        logprobs = {
            position: {token: found.logprob for token, found in row.items()}
            for position, row in rows.items()
        }
        return cls(prompt, [*prompt, *completion.token_ids], logprobs)

    def after_other_tokens(self) -> "Answer":
        """The generated part, as if the prompt had differed in all but its end."""
        kept = len(self.prompt) - 1
        tokens = [*(token + 1 for token in self.prompt[:kept]), *self.tokens[kept:]]
        logprobs = {at: row for at, row in self.logprobs.items() if at >= kept}
        return replace(self, tokens=tokens, logprobs=logprobs)


class Reference:
    @unmocked
    def __init__(self, architecture: str, checkpoint: Path, processor: Any) -> None:
        self._processor = processor
        self._model = getattr(transformers, architecture).from_pretrained(
            checkpoint, dtype=torch.float32, attn_implementation="eager"
        )

    @property
    def takes_text_alone(self) -> bool:
        images = inspect.signature(self._model.forward).parameters.get("pixel_values")
        needs_image = images is not None and images.default is images.empty
        return not (needs_image or self._model.config.is_encoder_decoder)

    @unmocked
    @torch.inference_mode()
    def error(self, answer: Answer) -> float:
        """The largest in a log-probability, in standard deviations of the logits."""
        rows = self._model(**self._inputs(answer), use_cache=False).logits[0]
        # A model that adds its image's tokens itself has rows for those in front.
        rows = rows[-len(answer.tokens) :].float().log_softmax(-1)
        errors = [
            abs(rows[position, token] - logprob) / rows[position].std()
            for position, reported in answer.logprobs.items()
            for token, logprob in reported.items()
        ]
        return float(torch.stack(errors).nan_to_num(torch.inf).max())

    def _inputs(self, answer: Answer) -> dict[str, Any]:
        tokens = torch.tensor([answer.tokens])
        if getattr(self._model.config, "prefix_lm", False):
            is_prompt = torch.arange(tokens.size(1)) < len(answer.prompt)
            return {"input_ids": tokens, "token_type_ids": is_prompt[None].long()}
        if answer.media is None:
            return {"input_ids": tokens}
        modality, data = answer.media
        if self._model.config.is_encoder_decoder:
            extract = self._processor.feature_extractor
            sound = extract([data], sampling_rate=SAMPLING_RATE, return_tensors="pt")
            return {**sound, "decoder_input_ids": tokens}
        media: dict[str, Any] = {"return_tensors": "pt"}
        media[_PROCESSOR_ARGUMENTS[modality]] = [data]
        if self._model.config.model_type in _TYPES_ONLY_ON_REQUEST:
            media["return_mm_token_type_ids"] = True
        inputs = dict(self._processor(text=[answer.text], **media))
        prompt = inputs["input_ids"][0].tolist()
        require(prompt == answer.prompt, f"the prompt is {answer.prompt}, not {prompt}")
        inputs.pop("labels", None)
        if "pixel_values" in inputs:  # Llama 4's are in bf16
            inputs["pixel_values"] = inputs["pixel_values"].float()
        for name in inputs.keys() & _TOKEN_TYPES:
            generated = len(answer.tokens) - len(prompt)
            padding = inputs[name].new_zeros(1, generated)
            inputs[name] = torch.cat([inputs[name], padding], dim=1)
        return inputs | {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
