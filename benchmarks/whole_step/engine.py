"""On the mocked V100: start one rank of a model at full size, and record its steps."""

import tempfile
from collections.abc import Sequence
from typing import Any

import transformers

from benchmarks.shapes import AGENT_PREFILL_TOKENS, GROUP_SIZE, Hybrid
from benchmarks.whole_step.launches import Load, Recording
from benchmarks.whole_step.recorder import Recorder
from tools.rehearsal import families
from tools.rehearsal.mock import dry_run, interpreter, lone_rank
from tools.rehearsal.mock.memory import tensors_in
from vllm import LLM, SamplingParams

# As docs/performance.md recommends for an agent.
_PREFIX_MATCH_UNIT = 64
_MAX_MODEL_LEN = 131072
_SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
_AWQ = {
    "quant_method": "awq",
    "version": "gemm",
    "zero_point": True,
    "bits": 4,
    "group_size": GROUP_SIZE,
    "modules_to_not_convert": [
        "visual",
        "mtp",
        "in_proj_a",
        "in_proj_b",
        "shared_expert_gate",
    ],
}


def record(
    model: Hybrid, cards: int, loads: Sequence[Load], **arguments: Any
) -> list[Recording]:
    """The loads have the same number of drafts, since they share an engine."""
    dry_run.install()
    if cards > 1:
        arguments |= lone_rank.install(cards)
    if drafts := loads[0].drafts:
        speculation = {"method": "mtp", "num_speculative_tokens": drafts}
        arguments["speculative_config"] = speculation
    with interpreter.paused():
        llm = LLM(
            _write_config(model),
            load_format="dummy",
            skip_tokenizer_init=True,
            language_model_only=True,
            max_model_len=_MAX_MODEL_LEN,
            max_num_batched_tokens=AGENT_PREFILL_TOKENS,
            max_num_seqs=1,
            prefix_match_unit=_PREFIX_MATCH_UNIT,
            kv_cache_memory_bytes=16 << 30,
            # So that no launch of the next step is recorded with this one.
            async_scheduling=False,
            kernel_config={"enable_jit_warmup": False},
            seed=0,
            **arguments,
        )
    return [_record(llm, load, token) for token, load in enumerate(loads, 1)]


def _record(llm: LLM, load: Load, token: int) -> Recording:
    """Each load's prompt repeats a token of its own, so they share no prefix."""
    engine = llm.llm_engine
    [caches] = llm.collective_rpc(_cache_addresses)
    recorder, prefix = Recorder(caches), load.keys - load.tokens

    def add_request(length: int, answer: int) -> None:
        request = SamplingParams(**_SAMPLING, max_tokens=answer, ignore_eos=True)
        prompt = {"prompt_token_ids": [token] * length}
        engine.add_request(f"{token}-{length}", prompt, request)

    def until_it_answers() -> Any:
        while True:
            recorder.begin_step()
            if outputs := engine.step():
                return outputs[0]

    if is_decoding := load.tokens == 1 + load.drafts:
        add_request(prefix, 1 + load.tokens)
        until_it_answers()
    else:
        if prefix:
            add_request(prefix, 1)
            until_it_answers()
        add_request(load.keys, 1)
    dry_run.observer = recorder
    output = until_it_answers()
    dry_run.observer = None
    while engine.has_unfinished_requests():
        engine.step()
    computed = load.tokens if is_decoding else load.keys - output.num_cached_tokens
    return Recording(load, recorder.launches, computed)


def _cache_addresses(worker: Any) -> set[int]:
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    caches = tensors_in([getattr(layer, "kv_cache", None) for layer in layers])
    return {cache.untyped_storage().data_ptr() for cache in caches}


def _write_config(model: Hybrid) -> str:
    small = families.QWEN3_5.config["text_config"]
    kinds = 3 * ["linear_attention"] + ["full_attention"]
    text = small | {
        "vocab_size": model.vocabulary,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.mlp_size,
        "num_hidden_layers": model.layers,
        "layer_types": model.attention_layers * kinds,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_size,
        "linear_num_key_heads": model.delta_key_heads,
        "linear_num_value_heads": model.delta_value_heads,
        "max_position_embeddings": 262144,
    }
    if model.experts:
        text |= {
            "num_experts": model.experts,
            "num_experts_per_tok": model.top_k,
            "moe_intermediate_size": text.pop("intermediate_size"),
            "shared_expert_intermediate_size": model.shared_expert_size,
        }
    kind = "Moe" if model.experts else ""
    config = getattr(transformers, f"Qwen3_5{kind}Config")(
        text_config=text,
        architectures=[f"Qwen3_5{kind}ForConditionalGeneration"],
        dtype="float16",
        quantization_config=_AWQ,
    )
    folder = tempfile.mkdtemp()
    config.save_pretrained(folder)
    return folder
