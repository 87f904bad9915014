"""Run engines in forks of one process that has imported them, which saves most of a
start. Call `survey` and `command` through `in_warm_process`."""

import asyncio
import importlib
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.support.servers import ENGINE_ENVIRONMENT
from vllm.longtail.cli import run_if_ours
from vllm.longtail.common.isolation import Limits, Stopped, run_isolated
from vllm.longtail.verify import prompts
from vllm.longtail.verify.run import Options, run_reference
from vllm.longtail.verify.transcript import Transcript

SMALL = (
    *("--enforce-eager", "--distributed-executor-backend=uni", "--max-num-seqs=4"),
    *("--max-model-len=1024", "--kv-cache-memory-bytes=200M"),
    *("--mm-processor-cache-gb=0", '--limit-mm-per-prompt={"image": 1, "video": 0}'),
    "--kernel-config.enable_jit_warmup=false",
)
_MODELS = {
    "Idefics3ForConditionalGeneration": "idefics3",
    "InternVLChatModel": "internvl",
    "Qwen2VLForConditionalGeneration": "qwen2_vl",
    "Qwen3ForCausalLM": "qwen3",
}
_PRELOADED = (
    "vllm.longtail.verify.engine",
    "vllm.longtail.verify.reference",
    "vllm.model_executor.models.interns1",
    "vllm.model_executor.models.transformers",
    "vllm.v1.engine.async_llm",
    "vllm.v1.worker.cpu.standalone_model_runner",
    "vllm.longtail.quant.configs",
    "vllm.v1.worker.cpu_worker",
)


def in_warm_process(function, *arguments, **keywords):
    return _pool().submit(function, *arguments, **keywords).result()


@cache
def _pool():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _warm_up)


def _warm_up():
    os.environ.update(
        ENGINE_ENVIRONMENT,
        VLLM_WORKER_MULTIPROC_METHOD="fork",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",  # or the worker gets a third process
        OMP_NUM_THREADS="1",
        TORCHDYNAMO_DISABLE="1",  # the sampler's helpers take seconds to compile
    )
    del os.environ["VLLM_CPU_KVCACHE_SPACE"]
    from vllm import ModelRegistry

    for name in _PRELOADED:
        importlib.import_module(name)
    # Otherwise the registry starts a Python of its own to inspect each.
    for name, module in _MODELS.items():
        code = importlib.import_module(f"vllm.model_executor.models.{module}")
        ModelRegistry.register_model(name, getattr(code, name))


def in_fork(function, *arguments):
    return _forked(lambda _: function(*arguments))


def _forked(function):
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        limits = Limits(3600, memory_bytes=None)
        ((_, result),) = run_isolated(function, [""], 1, limits, Path(log.name))
        assert not isinstance(result, Stopped), f"{result}\n{log.read()[-12000:]}"
    return result


@dataclass(frozen=True)
class Survey:
    transcript: Transcript
    launches: dict
    planted: dict  # a transcript for each fault


def survey(model, *flags, faults=(), chats=None):
    """Question one engine: as it is, and then with each fault in turn."""
    from vllm.longtail.verify import engine

    chats = chats or prompts.chats()
    extension = "--worker-extension-cls=tests.verify.probe.Probe"

    async def ask():
        args = engine.parse_flags(str(model), [*SMALL, extension, *flags])
        async with engine.started(args) as server:
            call = server.engine_client.collective_rpc
            await call("start_counting")
            healthy = await engine.question(server, chats)
            (launches,) = await call("take_launch_counts")
            planted = {}
            for fault in faults:
                await call("plant", args=(fault,))
                await server.engine_client.reset_prefix_cache()
                await server.engine_client.reset_encoder_cache()
                planted[fault] = await engine.question(server, chats)
            return Survey(healthy, launches, planted)

    return _forked(lambda _: asyncio.run(ask()))


def command(logs, *arguments):
    """`vllm verify` with these arguments: its status, output and error output."""

    def run(out, err):
        os.dup2(out.fileno(), 1)
        os.dup2(err.fileno(), 2)
        tempfile.tempdir = str(logs)
        sys.argv = ["vllm", "verify", *map(str, arguments)]
        try:
            run_if_ours()
        except SystemExit as stop:
            return stop.code

    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        status = _forked(lambda _: run(out, err))
        out.seek(0), err.seek(0)
        return status, out.read(), err.read()


def judge(transcript, tolerance=None, reference=None):
    return run_reference(transcript, Options((), (), 0, tolerance, reference))
