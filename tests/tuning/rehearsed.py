"""What test_rehearsal.py runs on a mocked card, whose kernels can be given faults."""

import os
import time
from dataclasses import dataclass, field
from functools import partial

import torch

from tests.support import harness
from tools.rehearsal import events, features
from tools.rehearsal.mock import graphs, interpreter, memory, tuning
from tools.rehearsal.mock.runtime import replace
from tools.rehearsal.mock.tensors import op_handlers
from tools.rehearsal.reference import Reference
from vllm import LLM, SamplingParams
from vllm.longtail.kernels import choices
from vllm.longtail.tuning import checking, full_search, startup
from vllm.longtail.tuning.check import catalogue, child
from vllm.longtail.tuning.timing import limits, timer, trial

_OPS = ("weight_only_matmul", "few_row_matmul", "expert_matmul", "paged_attention")
_phase = "serving"


@dataclass(frozen=True)
class Script:
    # By variant: "wrong", "abort" or "hang".
    faults: dict = field(default_factory=dict)
    faulty_card: int = 0
    # By variant, or by the twin's op. The rest take a millisecond.
    seconds: dict = field(default_factory=dict)
    # The check takes these on the host executor, and passes the rest unseen.
    checked: tuple = ()
    breaks_timer: bool = False
    times: bool = True


def _launch(script, op, handler, output, *arguments, **options):
    variant = options.get("variant", op)
    events.note(_phase, variant)
    seconds = script.seconds.get(variant, 1e-3)
    if _phase != "timing":
        handler(output, *arguments, **options)
    graphs.launch(partial(graphs.spend, seconds))
    fault = memory.selected_card == script.faulty_card and script.faults.get(variant)
    if fault == "abort":
        os.abort()
    elif fault == "hang":
        time.sleep(3600)
    elif fault == "wrong":
        output[..., 5] += 100


def _during(phase, function):
    def call(*args, **kwargs):
        global _phase
        before, _phase = _phase, phase
        try:
            return function(*args, **kwargs)
        finally:
            _phase = before

    return call


def _fails(*args):
    raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def follow(script):
    for op in (*_OPS, "dequantize", "gated_delta_prefill"):
        if handler := op_handlers.get(f"longtail::{op}"):
            op_handlers[f"longtail::{op}"] = partial(_launch, script, op, handler)
    tuning.check_for_real()
    if script.times:
        tuning.time_for_real()
    whole = catalogue.for_card
    is_wanted = (*script.checked, *script.faults)
    replace(
        catalogue,
        for_card=lambda needs: [
            k for k in whole(needs) if k.name.startswith(is_wanted)
        ],
    )
    replace(child, serve=_during("checking", child.serve))
    for module in (startup, full_search):
        replace(module, decide=_during("comparing", module.decide))
    # Only the script's times count, so nothing is computed for the timer.
    measure = interpreter.paused()(timer.Timer.measure)
    replace(timer.Timer, measure=_during("timing", measure))
    replace(trial, _MOST_CALLS=2)
    if script.breaks_timer:
        replace(timer, _capture=_fails)


def answer(script, family, pair, arguments):
    """Check the engine's answers against transformers. Return some bits of them."""
    follow(script)
    with interpreter.starting_up():
        llm = LLM(str(pair.quantized), **arguments)
    reference = Reference(family, pair.dequantized)
    features.text(features.Engine(llm, family, pair.dequantized, reference))
    greedy = SamplingParams(temperature=0, max_tokens=3, logprobs=1)
    (output,) = llm.generate([{"prompt_token_ids": [5, 6, 7]}], greedy)
    return output.outputs[0].cumulative_logprob


def tune(script, output, *arguments):
    """Return the command's status."""
    follow(script)
    replace(limits, _COPIED_BYTES=1024, _MATRIX_SIDE=16)
    replace(full_search.attention_trials, USUAL_CONTEXT=32)
    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT), 1)
    try:
        with interpreter.starting_up():
            harness.vllm("tune", *arguments)
    except SystemExit as stop:
        return stop.code


def check_everything(dtype):
    tuning.check_for_real()
    wanted = catalogue.for_card(catalogue.Needs(dtype, (128,), has_experts=True))
    results = checking.check_card(torch.device("cuda", 0), wanted)
    return {result.name: result.failure for result in results}


def variant_names():
    """Of the 4-bit GEMM, and of attention for heads of 128."""
    ops = torch.ops.longtail
    attention = (ops.attention_variants(128, fp8, False) for fp8 in (False, True))
    return [
        *ops.matmul_variants("int4"),
        *(name for each in attention for name in each),
    ]


def choices_without_triton():
    """What is selected, or the error, once Triton's kernels have failed."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.longtail.quant.selection import unquantized_experts
    from vllm.model_executor.layers.fused_moe import config as moe
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import get_attn_backend

    def attention(dtype, named=None):
        config.attention_config.backend = named
        return get_attn_backend(128, dtype, "auto").get_name()

    def vision():
        return current_platform.get_vit_attn_backend(80, torch.bfloat16).name

    def experts(dtype):
        layer = moe.FusedMoEConfig(
            **dict.fromkeys(["num_experts", "num_local_experts"], 4),
            **dict.fromkeys(["hidden_dim", "intermediate_size"], 128),
            num_logical_experts=4,
            experts_per_token=2,
            moe_parallel_config=moe.FusedMoEParallelConfig.make_no_parallel(),
            activation=moe.MoEActivation.SILU,
            in_dtype=dtype,
            device="cuda",
            routing_method=moe.RoutingMethodType.TopK,
        )
        return unquantized_experts(layer).__name__

    def outcome(select, *arguments):
        try:
            return select(*arguments)
        except ValueError as error:
            return str(error)

    failed = ("triton_attention_head128_float16", "triton_experts_float16")
    choices.add_failures(dict.fromkeys(failed, "gave wrong results"))
    with set_current_vllm_config(config := VllmConfig()):
        return [
            outcome(attention, torch.half),
            outcome(attention, torch.bfloat16),
            outcome(attention, torch.half, AttentionBackendEnum.TRITON_ATTN),
            outcome(vision),
            outcome(experts, torch.half),
            outcome(experts, torch.bfloat16),
        ]
