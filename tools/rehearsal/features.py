"""Requests that exercise one feature each, and raise unless the answer is right."""

import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
from PIL import Image

from tools.rehearsal.checkpoints import write_adapter
from tools.rehearsal.families import Family
from tools.rehearsal.reference import Reference, require
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams


@dataclass(frozen=True)
class Engine:
    llm: LLM
    family: Family
    checkpoint: Path
    reference: Reference

    def generate(self, prompts: Any, parameters: Any, **options: Any) -> Any:
        return self.llm.generate(prompts, parameters, use_tqdm=False, **options)


def parameters(**changes: Any) -> SamplingParams:
    defaults = {"temperature": 0, "max_tokens": 3, "logprobs": 5, "ignore_eos": True}
    return SamplingParams(**defaults | changes)


def picture() -> Image.Image:
    noise = numpy.random.default_rng(0).integers(256, size=(12, 16, 3), dtype="uint8")
    return Image.fromarray(noise).resize((128, 96))


def _require_among_best(
    engine: Engine, output: Any, scores: torch.Tensor, count: int = 1
) -> None:
    chosen = scores[range(len(scores)), list(output.outputs[0].token_ids)]
    least = scores.topk(count).values[:, -1]
    require(
        (chosen >= least - engine.family.tolerance).all(),
        f"a token is not in the top {count}",
    )


def _check_greedy(engine: Engine, output: Any) -> None:
    _require_among_best(engine, output, engine.reference.check(output))


def text(engine: Engine) -> None:
    for output in engine.generate(["Volta", "A second, longer prompt"], parameters()):
        _check_greedy(engine, output)


def many_requests(engine: Engine) -> None:
    """More than fit at once, so that steps mix prompts with answers."""
    count = engine.llm.llm_engine.vllm_config.scheduler_config.max_num_seqs + 4
    prompts = [_long_prompt(seed, 1 + seed % 5) for seed in range(count)]
    requests = [parameters(max_tokens=2 + seed % 2) for seed in range(count)]
    for output in engine.generate(prompts, requests):
        _check_greedy(engine, output)


def image(engine: Engine) -> None:
    prompt = f"See {engine.family.image_marker} and say"
    request = {"prompt": prompt, "multi_modal_data": {"image": picture()}}
    (output,) = engine.generate(request, parameters())
    output.prompt = prompt
    engine.reference.check(output, picture())


def _penalized(engine: Engine, output: Any, request: SamplingParams) -> torch.Tensor:
    prompt, answer = output.prompt_token_ids, list(output.outputs[0].token_ids)
    rows = engine.reference.logits(output)[len(prompt) - 1 : -1].clone()
    for step, row in enumerate(rows):
        for token in {*prompt, *answer[:step]}:
            row[token] *= request.repetition_penalty ** (-1 if row[token] > 0 else 1)
            if count := answer[:step].count(token):
                row[token] -= request.presence_penalty
                row[token] -= request.frequency_penalty * count
    return rows


def sampling(engine: Engine) -> None:
    hot = {"temperature": 2.0, "seed": 0}
    requests = [
        parameters(**hot, top_k=3),
        parameters(temperature=1.0, top_p=0.001, prompt_logprobs=2),
        parameters(**hot, min_p=0.999),
        parameters(logit_bias={99: 100.0}, min_tokens=2, bad_words=["x"]),
        # Negative, so that the best token changes even where none repeats by itself.
        parameters(
            frequency_penalty=-2.0, presence_penalty=-1.5, repetition_penalty=1.2
        ),
    ]
    outputs = engine.generate(["Sample"] * len(requests), requests)
    top_k, top_p, min_p, biased, penalized = outputs
    _require_among_best(engine, top_k, engine.reference.check(top_k), 3)
    _check_greedy(engine, top_p)
    _check_greedy(engine, min_p)
    require(set(biased.outputs[0].token_ids) == {99}, "logit_bias had no effect")
    _require_among_best(engine, penalized, _penalized(engine, penalized, requests[-1]))


def structured_output(engine: Engine) -> None:
    pattern, schema = r"V\d\d", {"enum": [[7]]}
    requests = [
        SamplingParams(seed=0, structured_outputs=constraint)
        for constraint in (
            StructuredOutputsParams(regex=pattern),
            StructuredOutputsParams(json=schema),
        )
    ]
    matched, parsed = (o.outputs[0].text for o in engine.generate(["A", "B"], requests))
    require(re.fullmatch(pattern, matched), f"{matched!r} does not match {pattern}")
    require(json.loads(parsed) == [7], f"{parsed!r} does not match the schema")


def _long_prompt(seed: int, length: int) -> str:
    letters = numpy.random.default_rng(seed).integers(ord("a"), ord("z"), length)
    return "".join(map(chr, letters))


def chunked_prefill(engine: Engine) -> None:
    config = engine.llm.llm_engine.vllm_config.scheduler_config
    prompt = _long_prompt(0, config.max_num_batched_tokens + 21)
    (output,) = engine.generate(prompt, parameters())
    _check_greedy(engine, output)


def prefix_caching(engine: Engine) -> None:
    block = engine.llm.llm_engine.vllm_config.cache_config.block_size
    prefix = _long_prompt(1, block + 5)
    engine.generate(prefix + "one", parameters(max_tokens=1))
    (output,) = engine.generate(prefix + "two", parameters())
    require(output.num_cached_tokens >= block, "the prefix was computed again")
    _check_greedy(engine, output)


def short_turns(engine: Engine) -> None:
    """With --prefix-match-unit, a hybrid model resumes from inside a block."""
    cache = engine.llm.llm_engine.vllm_config.cache_config
    unit = cache.prefix_match_unit
    require(unit < cache.block_size, "a block is no longer than the unit")
    prefix = _long_prompt(2, unit + 5)
    engine.generate(prefix, parameters(max_tokens=1))
    (output,) = engine.generate(prefix + "next", parameters())
    require(output.num_cached_tokens == unit, "the prefix was computed again")
    _check_greedy(engine, output)


def lora(engine: Engine) -> None:
    merged = Reference(engine.family, engine.checkpoint)
    folder = Path(tempfile.mkdtemp()) / "adapter"
    write_adapter(merged.model, folder)
    adapters = [LoRARequest("adapter", 1, str(folder)), None]
    adapted, plain = engine.generate(["Adapt"] * 2, parameters(), lora_request=adapters)
    merged.check(adapted)
    engine.reference.check(plain)


def speculation(engine: Engine) -> None:
    """Whatever is drafted, the answer must be the target model's."""
    # With two tokens allowed, and both in the prompt, an n-gram always matches.
    allowed = engine.llm.get_tokenizer().encode("ab")
    request = parameters(max_tokens=6, allowed_token_ids=allowed)
    (output,) = engine.generate("aabbabaab", request)
    rows = engine.reference.check(output)
    banned = torch.ones(rows.size(1), dtype=torch.bool)
    banned[allowed] = False
    _require_among_best(engine, output, rows.masked_fill(banned, -torch.inf))
    counters = {each.name: each for each in engine.llm.get_metrics()}
    require(counters["vllm:spec_decode_num_draft_tokens"].value, "nothing was drafted")
