"""What share of a decode step the guard against non-finite logits takes.

Usage: python -m benchmarks.logits_guard [--model NAME] [--batch-sizes N ...]

It times real steps on this machine's device, then each part of the guard alone, on the
same engine and shapes: the difference between two whole runs would drown in their
noise. Exits with 1 if a share is over budget.
"""

import argparse
import math
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from tabulate import tabulate

from vllm import LLM, SamplingParams
from vllm.longtail.guard.logits.sampling import LogitsCheck
from vllm.platforms import current_platform
from vllm.v1.outputs import ModelRunnerOutput

BUDGET = 0.01
_STEPS, _CALLS = 12, 200


def median_seconds(call: Callable[[], object], count: int) -> float:
    """Waiting for a card after each call counts against the guard, which never does."""
    # A busy machine would stretch the steps, and not the guard's short calls.
    clock = time.process_time if current_platform.is_cpu() else time.perf_counter
    times = []
    for _ in range(count):
        start = clock()
        call()
        if not current_platform.is_cpu():
            torch.accelerator.synchronize()
        times.append(clock() - start)
    return statistics.median(times)


def step_seconds(engine: Any, batch_size: int) -> float:
    request = SamplingParams(temperature=0, max_tokens=_STEPS + 4, ignore_eos=True)
    for index in range(batch_size):
        engine.add_request(str(index), {"prompt_token_ids": [100 + index]}, request)
    engine.step()
    seconds = median_seconds(engine.step, _STEPS)
    while engine.has_unfinished_requests():
        engine.step()
    return seconds


@torch.inference_mode()
def guard_seconds(core: Any, batch_size: int) -> list[float]:
    """Of the check, the zeroing of new blocks and the scheduler's part, for a step."""
    runner = core.model_executor.driver_worker.model_runner
    shape = batch_size, runner.model_config.get_vocab_size()
    logits = torch.randn(shape, device=runner.device).to(runner.model_config.dtype)
    starts = torch.arange(batch_size + 1, dtype=torch.int32, device=runner.device)
    batch = SimpleNamespace(cu_num_logits=starts, num_reqs=batch_size)
    check = partial(LogitsCheck(is_on=True).sample, lambda *_: SimpleNamespace())

    # Each request takes a new block once in `block_size` steps.
    blocks_per_step = batch_size / runner.cache_config.block_size
    blocks = list(range(1, math.ceil(blocks_per_step) + 1))
    zero = runner.kv_block_zeroer.zero_block_ids

    names = [str(index) for index in range(batch_size)]
    result = ModelRunnerOutput(names, num_nans_in_logits=dict.fromkeys(names, 0))
    fail = core.scheduler.non_finite_logits.fail_requests
    return [
        median_seconds(lambda: check(logits, batch), _CALLS),
        median_seconds(lambda: zero(blocks), _CALLS) * blocks_per_step / len(blocks),
        median_seconds(lambda: fail(None, result, defaultdict(list), ()), _CALLS),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8, 32])
    arguments = parser.parse_args()
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1")
    on_cpu = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 30}
    engine = LLM(
        arguments.model,
        dtype="float16",
        max_model_len=256,
        max_num_seqs=max(arguments.batch_sizes),
        distributed_executor_backend="uni",
        **(on_cpu if current_platform.is_cpu() else {}),
    ).llm_engine
    rows, shares = [], []
    for size in arguments.batch_sizes:
        step = step_seconds(engine, size)
        parts = guard_seconds(engine.engine_core.engine_core, size)
        shares.append(sum(parts) / step)
        times = [f"{seconds * 1e3:.3f}" for seconds in (step, *parts)]
        rows.append([str(size), *times, f"{shares[-1]:.2%}"])
    print(f"{arguments.model} on {current_platform.get_device_name()}, in ms")
    header = ["requests", "step", "check", "zeroing", "scheduler", "share"]
    print(tabulate(rows, header, "github", disable_numparse=True))
    return int(max(shares) >= BUDGET)


if __name__ == "__main__":
    sys.exit(main())
