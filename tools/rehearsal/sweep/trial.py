"""On a mocked machine: start the engine on one architecture, and check its answers."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers

from tools.rehearsal import events
from tools.rehearsal.features import parameters
from tools.rehearsal.mock import interpreter
from tools.rehearsal.mock.compiler import unmocked
from tools.rehearsal.plan import UNCOMPILED
from tools.rehearsal.reference import require
from tools.rehearsal.sweep.checkpoints import save_model
from tools.rehearsal.sweep.comparison import Answer, Reference
from tools.rehearsal.sweep.media import Media
from tools.rehearsal.sweep.shrink import exceptions, small_config
from tools.rehearsal.tokenizer import TOKEN_IDS, make_tokenizer
from vllm import LLM

# In standard deviations of the logits.
_TOLERANCES = {torch.float32: 0.04, torch.float16: 0.04, torch.bfloat16: 0.25}
# How many tolerances a wrong prompt or image must be away from the right one.
_MARGIN = 2
# Rounding may send a token to another expert, so such a model gets further prompts.
_ATTEMPTS_WITH_EXPERTS = 3
# The first is longer than a step, a block and a sliding window.
_PROMPT_LENGTHS = (21, 5)
_ARGUMENTS = UNCOMPILED | {
    "max_model_len": 256,
    "max_num_batched_tokens": 16,
    "max_num_seqs": 2,
    "kv_cache_memory_bytes": 32 << 20,
    "disable_log_stats": True,
}
_MODALITIES = ("image", "video", "audio")


def run(
    architecture: str, arguments: Mapping[str, Any], changes: Mapping[str, Any]
) -> None:
    """Notes each stage that it has passed. `changes` are to the shrunk config."""
    folder = Path(tempfile.mkdtemp()) / "model"
    config_class = getattr(transformers, architecture).config_class
    own = exceptions(config_class.model_type)
    if "untried" in own:
        events.note("untried", own["untried"])
        return
    media = Media.of(config_class.model_type)
    processor = _save(architecture, folder, media, changes)
    reference = Reference(architecture, folder, processor)
    events.note("stage", "shrunk")
    limits = _media_arguments(media) if config_class.sub_configs or media else {}
    limits |= own.get("engine", {})
    with interpreter.starting_up():
        llm = LLM(str(folder), **_ARGUMENTS | limits | dict(arguments))
    events.note("stage", "started")
    config = llm.llm_engine.vllm_config.model_config
    events.note("dtype", str(config.dtype).removeprefix("torch."))
    trial = _Trial(llm, reference, _TOLERANCES[config.dtype], config.is_moe)
    if reference.takes_text_alone:
        trial.check_text()
        events.note("input", "text")
    if media:
        trial.check_media(media, config.is_encoder_decoder)
        events.note("input", media.modality)


@unmocked
def _save(
    architecture: str, folder: Path, media: Media | None, changes: Mapping[str, Any]
) -> Any:
    processor = media.make_processor() if media else make_tokenizer()
    ids = {
        name: processor.tokenizer.convert_tokens_to_ids(token)
        for name, token in (media.tokens if media else {}).items()
    }
    save_model(architecture, folder, small_config(architecture, ids, **changes))
    processor.save_pretrained(folder)
    if media:
        media.add_published(folder)
    return processor


def _media_arguments(media: Media | None) -> dict[str, Any]:
    if media is None:
        return {"language_model_only": True}
    counts = {name: int(name == media.modality) for name in _MODALITIES}
    return {
        "limit_mm_per_prompt": counts,
        "skip_mm_profiling": True,
        "max_num_batched_tokens": 256,
    }


class _Trial:
    def __init__(
        self, llm: LLM, reference: Reference, tolerance: float, has_experts: bool
    ) -> None:
        self._llm, self._reference, self._tolerance = llm, reference, tolerance
        self._seeds = range(_ATTEMPTS_WITH_EXPERTS if has_experts else 1)

    def check_text(self) -> None:
        answer = self._first_right(self._ask_in_text)
        self._require_noticed(answer.after_other_tokens(), "prompt")

    def check_media(self, media: Media, is_encoder_decoder: bool) -> None:
        answer = self._first_right(
            lambda seed: [self._ask_with(media, seed, is_encoder_decoder)]
        )
        other = media.modality, media.sample(len(self._seeds))
        self._require_noticed(replace(answer, media=other), media.modality)

    def _ask_in_text(self, seed: int) -> list[Answer]:
        random = numpy.random.default_rng(seed)
        letters = TOKEN_IDS["A"], TOKEN_IDS["z"]
        prompts = [
            {"prompt_token_ids": random.integers(*letters, length).tolist()}
            for length in _PROMPT_LENGTHS
        ]
        request = parameters(prompt_logprobs=2)
        return list(
            map(Answer.of, self._llm.generate(prompts, request, use_tqdm=False))
        )

    def _ask_with(self, media: Media, seed: int, is_encoder_decoder: bool) -> Answer:
        text, data = f"{media.marker}Say {seed}", media.sample(seed)
        prompt: Any = {"prompt": text, "multi_modal_data": {media.modality: data}}
        if is_encoder_decoder:
            prompt = {"encoder_prompt": prompt | {"prompt": ""}, "decoder_prompt": text}
        (output,) = self._llm.generate(prompt, parameters(), use_tqdm=False)
        return replace(Answer.of(output), text=text, media=(media.modality, data))

    def _first_right(self, ask: Any) -> Answer:
        errors = []
        for seed in self._seeds:
            answers = ask(seed)
            errors.append(max(map(self._reference.error, answers)))
            print(f"Largest difference from transformers: {errors[-1]:.4f}")
            if errors[-1] <= self._tolerance:
                break
        least = min(errors)
        require(least <= self._tolerance, f"a log-probability is off by {least:.3f}")
        return answers[0]

    def _require_noticed(self, wrong: Answer, what: str) -> None:
        error = self._reference.error(wrong)
        print(f"Largest difference with another {what}: {error:.4f}")
        unnoticed = f"another {what} moves the reference by only {error:.3f}"
        require(error > _MARGIN * self._tolerance, unnoticed)
